"""The same as `dr-lightning train`; `--help` lists the options."""

import sys

from dr_lightning.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])

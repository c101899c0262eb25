"""The same as `dr-lightning evaluate`; `--help` lists the options."""

import sys

from dr_lightning.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])

from dr_lightning.cli import main

main()

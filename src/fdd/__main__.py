"""The entry point of `python -m fdd`, and of `accelerate launch -m fdd`."""

from fdd.cli.main import main

main()

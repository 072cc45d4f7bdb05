"""The `kernelopt` command, as `python -m kernelopt`."""

from kernelopt.cli.main import main

main()

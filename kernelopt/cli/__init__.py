"""The `kernelopt` command."""

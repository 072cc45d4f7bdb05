"""What KernelOpt needs of a machine, checked without importing torch or starting Ray."""

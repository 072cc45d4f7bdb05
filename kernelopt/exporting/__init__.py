"""`kernelopt export`: turning a stored run into a file that works without KernelOpt."""

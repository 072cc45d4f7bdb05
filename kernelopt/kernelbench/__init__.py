"""Writing a run as one file with a `ModelNew`, for KernelBench's own harness."""

"""Gate 4 and profiling: timing, the stock baselines, Nsight Compute and the roofline."""

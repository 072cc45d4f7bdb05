"""Rules that edit Inductor's own Triton kernels."""

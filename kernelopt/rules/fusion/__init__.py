"""Rules that replace ops by one of our kernels."""

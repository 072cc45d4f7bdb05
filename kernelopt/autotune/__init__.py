"""Choosing the launch configurations of a Triton or Helion file, which are then written into it."""

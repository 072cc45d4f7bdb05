"""Code that is copied into exported files. It imports only torch, Triton and the standard library.

KernelBench's static check refuses `try`, `pass` and `threading`, so none of them is used here.
"""

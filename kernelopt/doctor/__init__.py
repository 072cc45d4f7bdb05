"""The checks of `kernelopt doctor`. They neither import torch into this process nor start Ray."""

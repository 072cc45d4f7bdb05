"""Campaigns on simulated devices. Only the worker processes are fakes: they sleep, and make their timings up."""

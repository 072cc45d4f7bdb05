"""The four gates, timing, and the worker processes that run them."""

"""Capturing a model's graphs, and applying edits to them and to Inductor's wrapper."""

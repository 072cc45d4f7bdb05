"""Showing progress and results, in the terminal and as HTML."""

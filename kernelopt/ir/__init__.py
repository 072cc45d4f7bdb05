"""Graphs, patterns, recipes and the dispatch map, as plain data with no torch."""

"""Capture of the compiled program, the dispatch map and stitching: all use of torch's private API."""

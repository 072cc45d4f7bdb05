"""The delivered module: loading an artifact, its guards and its CUDA graphs. It imports nothing of the search."""

"""The checks of gates 1 to 3, which run inside a worker."""

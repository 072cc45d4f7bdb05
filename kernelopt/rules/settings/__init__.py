"""Rules that change how the same ops are dispatched or launched."""

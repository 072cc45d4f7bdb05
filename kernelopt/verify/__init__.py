"""Gates 1 to 3, and the order in which a candidate meets all four."""

"""Rules that rewrite a graph into an equal one with less work."""

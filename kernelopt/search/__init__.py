"""The search: its tree, beam and lessons, and the loop that the Coordinator runs."""

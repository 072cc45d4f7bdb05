"""Self-contained replacement code. Each file is copied whole into the artifacts that use it."""

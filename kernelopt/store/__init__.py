"""Run directories, snapshots and artifacts."""

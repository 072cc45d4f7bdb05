"""Starting Ray, placing actors, and driving a run."""

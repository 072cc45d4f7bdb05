"""What rules share for finding regions of a graph, and for estimating their time."""

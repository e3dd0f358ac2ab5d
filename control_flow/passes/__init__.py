"""Rewrites and annotations of the graph, one a file."""

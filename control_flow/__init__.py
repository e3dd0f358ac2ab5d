"""Graphs, passes and actors for control flow. Knows no socket, thread or Ray."""

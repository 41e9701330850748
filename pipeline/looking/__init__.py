"""Runs as they lie in their folders, finished or not: their state, their rows, and how two differ."""

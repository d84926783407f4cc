"""Bounds for several steps together, where step by step they would be loose or infinite."""

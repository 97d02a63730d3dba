"""Checks a stored graph, rewrites it for speed at load, and interprets it."""

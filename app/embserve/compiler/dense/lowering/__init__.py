"""Turns a stored graph of ATen operations into the IR."""

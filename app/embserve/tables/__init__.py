"""Embedding tables, and the lookup over them."""

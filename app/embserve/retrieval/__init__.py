"""Finds the items with the highest inner products, and knows which rows of a table are items."""

"""Keeps a stored version equal to a model that goes on training. It runs in the trainer."""

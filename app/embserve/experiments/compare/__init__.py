"""Compares a model's versions by what users did. Nothing here imports torch."""

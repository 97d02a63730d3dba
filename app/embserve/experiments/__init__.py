"""Finds out which version is better: the prediction log, comparisons, and offline scoring."""

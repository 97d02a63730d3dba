"""Imports checkpoints and live modules as model versions that the server can load."""

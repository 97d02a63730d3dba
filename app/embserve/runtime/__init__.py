"""Loads one version of a model into memory, and runs requests on it."""

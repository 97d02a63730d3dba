"""Runs a batch on the CPU or on a GPU."""

"""Runs batches on a GPU: one lookup kernel, and then a CUDA graph of the dense stage."""

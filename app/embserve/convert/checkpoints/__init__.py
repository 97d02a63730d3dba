"""Reads the tensors of a checkpoint, in each format that training jobs save."""

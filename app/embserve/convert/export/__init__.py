"""Cuts any `torch.export` program into an ids stage, lookups and a dense stage."""

"""Fuses the dense stage into native programs."""

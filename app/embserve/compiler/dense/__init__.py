"""Compiles the dense stage to a native program. `compiler.py` lists the passes in order."""

"""Reads an import's spec, and applies it to a converted model."""

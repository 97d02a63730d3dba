"""Rebuilds a model of a known architecture from its state dict."""

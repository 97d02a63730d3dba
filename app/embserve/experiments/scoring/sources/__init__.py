"""Readers that stream a file in blocks of rows, one for each format."""

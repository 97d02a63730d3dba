"""A model's catalog of items: its columns, the files it is read from, and its log of changes."""

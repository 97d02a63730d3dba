"""Reads a user's catalog file into arrays. Importing its modules needs pyarrow."""

"""Turns a table's columns into tensors, by the rules of `:predict`. It needs pyarrow."""

"""The typed IR, which describes the work for one row."""

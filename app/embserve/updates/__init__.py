"""Row updates: their checks, their files, and the log that orders them."""

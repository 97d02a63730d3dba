"""`embserve loadtest`. Nothing here imports torch, so that a test starts at once."""

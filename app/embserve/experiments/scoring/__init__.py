"""`embserve score`, which runs a model over a file or a prediction log."""

"""The models that a server holds, and the workers that run them."""

"""What every transport tells callers about a model, and which role may do what."""

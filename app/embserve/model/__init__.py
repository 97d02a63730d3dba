"""A model: its stored form, and how it runs."""

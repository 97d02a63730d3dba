"""Answers `:recommend` for one loaded version, and keeps its items in step with the updates."""

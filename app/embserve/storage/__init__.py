"""A model's folder on disk: its versions, their files, and how a new version is published."""

"""Updates to a version's rows and weights: their checks, their files, and their log."""

"""The log, metrics and live model quality."""

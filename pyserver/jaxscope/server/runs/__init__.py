"""Stored runs: finding and reading them, and showing them on the files as they are now."""

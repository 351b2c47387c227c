"""Stored runs, laid over the files as they are now."""

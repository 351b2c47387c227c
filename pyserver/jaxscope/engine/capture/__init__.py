"""Saving a call, and making it again against other source."""

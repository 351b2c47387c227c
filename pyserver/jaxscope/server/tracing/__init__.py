"""Tracing the open files' functions in workers, on request and as the user types."""

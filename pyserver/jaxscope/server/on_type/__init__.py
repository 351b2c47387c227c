"""Tracing the open files' functions as the user types, and the diagnostics that it gives."""

"""Turning what an examination found into findings that a person can act on."""

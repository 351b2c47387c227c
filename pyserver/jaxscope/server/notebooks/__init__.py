"""Notebooks, which the rest of the server takes for one Python document."""

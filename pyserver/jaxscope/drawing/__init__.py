"""A graph as a picture or a page. Standard library only, and nothing to build."""

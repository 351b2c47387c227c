"""Watching a program's compiled calls at full speed."""

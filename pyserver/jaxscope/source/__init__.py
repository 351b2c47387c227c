"""Python source as text. Standard library only."""

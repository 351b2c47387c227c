"""The latest profile, on the lines as they are now."""

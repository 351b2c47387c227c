"""Following shapes through a whole file, with no data and none of its effects."""

"""`retrace`: A function is compiled again and again."""

"""`retrace`: a function that is compiled again and again."""

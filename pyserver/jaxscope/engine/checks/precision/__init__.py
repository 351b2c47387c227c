"""`precision`: Rounding destroys the digits that a result needs."""

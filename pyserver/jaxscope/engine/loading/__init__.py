"""Running only as much of the user's files as one function needs, and doing no harm."""

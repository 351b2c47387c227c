"""Where a NaN or an infinity was born: a census of a call, and then the cause."""

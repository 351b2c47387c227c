"""`key-reuse`: A random key is used twice."""

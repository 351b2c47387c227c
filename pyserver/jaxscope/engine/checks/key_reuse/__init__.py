"""`key-reuse`: a PRNG key that is consumed twice."""

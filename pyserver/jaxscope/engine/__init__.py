"""Everything that runs in the user's interpreter, beside their JAX."""

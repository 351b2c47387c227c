"""The language server. It never imports JAX, and outlives the engine that it starts."""

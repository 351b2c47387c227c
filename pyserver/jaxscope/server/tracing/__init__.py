"""What to ask about a function, and the workers that trace it."""

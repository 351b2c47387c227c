"""`no-gradient`: A parameter is cut off from the loss, or its update is thrown away."""

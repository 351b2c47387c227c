"""`divergence`: The loss rises by orders of magnitude, and does not come back."""

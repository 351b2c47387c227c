"""Statistics of sampled calls, step by step."""

"""The silent faults at the border between Python and JAX."""

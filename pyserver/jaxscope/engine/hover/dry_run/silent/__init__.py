"""The silent faults that a dry run's jaxpr shows, with no values."""

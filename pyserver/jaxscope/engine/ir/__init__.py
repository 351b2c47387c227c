"""Jaxprs as jaxscope reads and rewrites them. It knows nothing of what they are rewritten for."""

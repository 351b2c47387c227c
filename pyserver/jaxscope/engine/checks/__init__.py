"""The checks, one to a file or a package. `base.py` says how to add one."""

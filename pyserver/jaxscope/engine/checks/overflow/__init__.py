"""`overflow`: An integer wraps, and its size matters afterwards."""

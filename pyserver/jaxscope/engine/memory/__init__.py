"""What a compiled program holds at its peak, and whose it is. None of it needs a device."""

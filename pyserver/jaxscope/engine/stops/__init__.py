"""Places in compiled code where the debugger can stop."""

"""One run of a program: it puts the other packages together, and stores what they find."""

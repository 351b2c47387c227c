"""Running a held call again, to learn what happened inside it."""

"""What a run passes on to the processes that the program starts, and where they store theirs."""

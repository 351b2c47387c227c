"""Plain data that the engine makes and the front ends show. Standard library only."""

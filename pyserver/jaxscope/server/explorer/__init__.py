"""A function's jaxpr, HLO and name stacks: in hovers, in linked views and as a tree."""

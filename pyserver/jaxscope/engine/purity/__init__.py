"""Finding Python state that was frozen into a trace, and effects that happen only while tracing."""

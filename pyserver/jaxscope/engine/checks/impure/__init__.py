"""The `impure` check: state that is frozen into a trace, and effects that happen only then."""

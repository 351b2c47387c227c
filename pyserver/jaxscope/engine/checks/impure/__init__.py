"""`impure`: Python state or a side effect was frozen into a trace.

`observer` follows the user's lines during a trace, and collects `evidence`. If that is suspicious,
`retracer` traces again and compares the jaxprs. It does so only in a process that may be spoilt:
the hover's (`editor`), or for a running program (`check`) a `worker` that is sent a copy of the
function (`pickling`).
"""

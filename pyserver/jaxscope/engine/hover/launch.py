"""Starts the tracing worker in any interpreter. Run by path, so that it needs no installing."""

import os
import runpy
import sys

if __name__ == "__main__":
    here = os.path.dirname(os.path.abspath(__file__))
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("it is Python " + sys.version.split()[0] + ", and jaxscope needs 3.10 or newer")
    # The modules beside this one must not stand in for the user's.
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(here)]
    package = os.path.dirname(os.path.dirname(here))
    runpy.run_path(os.path.join(package, "__main__.py"))["_load_own_package"]()

    from jaxscope.engine.hover.worker import serve

    serve()

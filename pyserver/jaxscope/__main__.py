"""`python -m jaxscope`, and `python path/to/jaxscope` for a copy that is not installed.

Its syntax must suit a Python that is too old, which is told so.
"""

import importlib.util
import os
import sys


def _load_own_package() -> None:
    """Import this folder as `jaxscope` without putting its neighbours on the user's path."""
    folder = os.path.dirname(os.path.abspath(__file__))
    spec = importlib.util.spec_from_file_location(
        "jaxscope", os.path.join(folder, "__init__.py"), submodule_search_locations=[folder]
    )
    assert spec and spec.loader
    sys.modules["jaxscope"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        found = sys.executable + " is Python " + sys.version.split()[0]
        sys.stderr.write(found + ", and jaxscope needs 3.10 or newer\n")
        sys.exit(78)  # `workers.TOO_OLD`
    if not __package__:
        _load_own_package()
    # First on the path is the working directory, or this folder. Neither may stand in for a
    # module that we or the user import; `run` puts the script's own folder there.
    if not __package__ or not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = os.path.dirname(os.__file__)

    from jaxscope import workers

    if sys.argv[1:2] == [workers.FLAG]:
        workers.main(*sys.argv[2:])

    from jaxscope.cli import main

    sys.exit(main())

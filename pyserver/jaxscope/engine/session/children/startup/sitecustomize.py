"""Python runs this first in each child of a watched program. Any version must be able to."""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_INHERITANCE = "jaxscope.engine.session.children.inheritance"


def _hide_from_environment():  # noqa: ANN202
    sys.path[:] = [entry for entry in sys.path if os.path.normpath(entry) != _FOLDER]
    sys.path_importer_cache.pop(_FOLDER, None)
    entries = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    theirs = [entry for entry in entries if os.path.normpath(entry) != _FOLDER]
    # A trailing separator on our folder stands for a variable that was set, and empty.
    if theirs or _FOLDER + os.sep in entries:
        os.environ["PYTHONPATH"] = os.pathsep.join(theirs)
    return os.environ.pop("JAXSCOPE_PARENT", None)


def _inherit(link):  # noqa: ANN001, ANN202
    """Load that one file: the package would cost a child that never imports JAX too much."""
    path = os.path.join(os.path.dirname(_FOLDER), "inheritance.py")
    module = sys.modules[_INHERITANCE] = type(sys)(_INHERITANCE)
    module.__file__ = path
    type(__loader__)(_INHERITANCE, path).exec_module(module)  # type: ignore
    module.receive(link, _start_session)


def _start_session(link):  # noqa: ANN001, ANN202
    from jaxscope.engine.session.forks import start_child

    start_child(link)


_link = _hide_from_environment()
if _link and sys.version_info[:2] >= (3, 7):
    _inherit(_link)

# The user's own comes next. If there is none, Python takes the error as it would have without us.
_this = sys.modules.pop("sitecustomize")
__import__("sitecustomize")

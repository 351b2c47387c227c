"""jaxscope shows what JAX hides, on the source lines where people wrote it.

PYTEST_DONT_REWRITE: pytest would otherwise warn, in a program that has imported us first.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["Finding", "Stopped", "Watch", "watch"]

if TYPE_CHECKING:
    from jaxscope.hosts.api import Stopped, Watch, watch
    from jaxscope.model.findings import Finding
else:
    _MODULES = {
        **dict.fromkeys(__all__, "api"),
        **dict.fromkeys(("load_ipython_extension", "unload_ipython_extension"), "ipython"),
    }

    def __getattr__(name: str) -> Any:
        """Loaded on first use, since every command and every pytest run imports this file."""
        if name not in _MODULES:
            raise AttributeError(f"module 'jaxscope' has no attribute {name!r}")
        return getattr(importlib.import_module(f"jaxscope.hosts.{_MODULES[name]}"), name)

"""Whether a value that was computed again is the one that was captured."""

import io
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from jaxscope.engine import objects
from jaxscope.engine.capture import pickles
from jaxscope.engine.jax_internals import aliases, jaxprs
from jaxscope.engine.loading import frames


def are_equal(one: object, other: object) -> bool:
    try:
        return _fingerprint(one) == _fingerprint(other)
    except Exception:
        return False


def _fingerprint(value: object) -> bytes:
    class Pickler(pickles.cloudpickle().Pickler):
        def persistent_id(self, obj: Any) -> object:
            if isinstance(obj, jax.Array | np.ndarray) and obj.dtype != object:
                host = aliases.read(jaxprs.buffers(obj)[0])
                return str(obj.dtype), host.shape, host.tobytes()
            if isinstance(obj, FunctionType):
                code, cells = obj.__code__, map(objects.cell_value, obj.__closure__ or ())
                # The user's own have their variables in scopes, and not in cells.
                is_users = code.co_filename in frames.sliced_files
                held = () if is_users else [content for content in cells if content is not obj]
                return code.co_filename, code.co_firstlineno, held
            if isinstance(obj, type | ModuleType):
                return getattr(obj, "__module__", ""), obj.__name__
            return None

        def reducer_override(self, obj: object) -> pickles.Reduced:
            return pickles.reduce(obj, _is_library) or super().reducer_override(obj)

    pickler = Pickler(stream := io.BytesIO(), protocol=4)
    pickler.fast = True  # Which objects are shared must make no difference.
    pickler.dump(value)
    return stream.getvalue()


def _is_library(module: ModuleType) -> bool:
    return type(module) is ModuleType

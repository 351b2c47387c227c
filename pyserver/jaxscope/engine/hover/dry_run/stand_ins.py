"""What a dry run calls in place of a library's function that has an effect, or needs devices."""

import re
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType

from jaxscope.engine.hover.dry_run.unknown import UNKNOWN, Skip
from jaxscope.engine.loading import frames

_EFFECT = re.compile(
    r"(load|save|restore|start|stop)(txt|z|z_compressed|_\w+)?|\w*from(file|txt)|tofile|memmap"
    r"|\w*Checkpoint(er|Manager)\w*|initialize|clear_caches|breakpoint|config_with_absl|compile"
    r"|device_get"
)
_HARMLESS = ("stop_gradient",)
_NEEDS_DEVICES = re.compile(
    r"(local_)?devices?(_count)?|process_(count|index)|default_backend"
    r"|(make|create)_\w*mesh|(Abstract)?Mesh|P|PartitionSpec|\w+Sharding"
)
_ONLY_PLACES = ("device_put", "with_sharding_constraint")


def for_call(name: str, owner: str, has_devices: bool) -> str | None:
    """The key of the stand-in for `owner.name(...)`, if it needs one."""
    if name in ("tqdm", "track", "block_until_ready") or (
        name in _ONLY_PLACES and jax.device_count() == 1
    ):
        return "same"
    if owner == "profiler" or (_EFFECT.fullmatch(name) and owner != "re" and name not in _HARMLESS):
        return "unknown"
    if _NEEDS_DEVICES.fullmatch(name) and not has_devices:
        return "unknown"
    return name if name in ("trange", "make_mesh") else None


def in_place_of(find: Callable[[], Any], key: str) -> Any:
    """A function of the user's own that has such a name is left alone."""
    try:
        function = find()
        code = getattr(getattr(function, "__func__", function), "__wrapped__", function)
        code = getattr(code, "__code__", None)
        if isinstance(function, type) and frames.is_users_class(function):
            return function
        if code and code.co_filename in frames.sliced_files:
            return function
    except (Exception, Skip):
        pass
    return _STAND_INS[key]


def _pmap(function: Any, axis_name: object = None, **options: Any) -> Any:
    """The program may be meant for more devices than there are here."""
    if jax.device_count() > 1:
        return jax.pmap(function, axis_name, **options)
    options.pop("donate_argnums", None)
    is_plain = options.keys() <= {"in_axes", "out_axes"}
    return jax.vmap(function, axis_name=axis_name, **options) if is_plain else UNKNOWN


def _make_mesh(*args: Any, **kwargs: Any) -> object:
    try:
        return jax.make_mesh(*args, **kwargs)
    except ValueError:  # There are too few devices.
        return AbstractMesh(tuple(args[0]), tuple(args[1]), (AxisType.Auto,) * len(args[0]))


_STAND_INS = {
    "unknown": UNKNOWN,
    "same": lambda value, *args, **kwargs: value,
    "trange": lambda *args, **kwargs: range(*args),
    "pmap": _pmap,
    "make_mesh": _make_mesh,
}

"""Using JAX for our own ends, unseen by the program's settings, caches and listeners."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from jax._src import api, config, core, mesh, sharding_impls, source_info_util, xla_bridge

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import patches
from jaxscope.engine.jax_internals.core import Device

_PLAIN_SETTINGS = {
    "debug_nans": False,
    "debug_infs": False,
    "debug_key_reuse": False,
    "disable_jit": False,
    "check_tracer_leaks": False,
    "enable_checks": False,
    "log_compiles": False,
    "explain_cache_misses": False,
    "no_tracing": False,
    "enable_pgle": False,
    "numpy_dtype_promotion": "standard",
    "numpy_rank_promotion": "allow",
}


@contextlib.contextmanager
def ours() -> Iterator[None]:
    """What runs inside is neither watched nor subject to the user's debugging settings."""
    before, guard.thread.ours = guard.thread.ours, True
    try:
        with contextlib.ExitStack() as stack:
            # Leaving `debug_nans` sets this thread's hook, which then hides the global one.
            if hook := getattr(api, "_post_hook_state", None):
                stack.callback(hook.set_local, hook.get_local())
            for name, value in _PLAIN_SETTINGS.items():
                stack.enter_context(getattr(config, name)(value))
            stack.enter_context(config.transfer_guard("allow"))
            stack.enter_context(core.set_current_trace(core.eval_trace))
            stack.enter_context(source_info_util.reset_name_stack())
            yield
    finally:
        guard.thread.ours = before


@contextlib.contextmanager
def on_cpu() -> Iterator[None]:
    """For work that the program's devices are waiting for. It is outside any mesh."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(config.default_device(_cpu_device()))
        if use_concrete_mesh := getattr(sharding_impls, "_internal_use_concrete_mesh", None):
            stack.enter_context(use_concrete_mesh(getattr(mesh, "empty_concrete_mesh", None)))
        stack.enter_context(mesh.use_abstract_mesh(mesh.empty_abstract_mesh))
        yield


@functools.cache
def _cpu_device() -> Device:
    try:
        return xla_bridge.local_devices(backend="cpu")[0]
    except RuntimeError:
        # `JAX_PLATFORMS` leaves it out. A client that is not registered is ours alone.
        return xla_bridge.make_cpu_client().local_devices()[0]


def double_precision(enabled: bool) -> contextlib.AbstractContextManager[object]:
    return config.enable_x64(enabled)


def steady_precision() -> contextlib.AbstractContextManager[object]:
    """The program's thread may switch `jax_enable_x64` in the middle of one of our traces."""
    return config.enable_x64(config.enable_x64.value)


def install() -> None:
    """Our compilations are not written to the persistent cache, nor announced to listeners."""
    patches.PERSISTENT_CACHE.apply(_muted)
    for patch in (*patches.MONITORING, *patches.DISPATCH_MONITORING):
        if patch.exists():
            patch.apply(_muted)


def _muted(original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def unless_ours(*args: object, **kwargs: object) -> object:
        return False if guard.thread.ours else original(*args, **kwargs)

    return unless_ours

"""Using JAX for our own ends, unseen by the program's settings, caches and listeners."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from jax._src import api, compilation_cache, config, core, dispatch, monitoring, source_info_util

from jaxscope.engine import guard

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


def double_precision(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    return config.enable_x64(enabled)


def steady_precision() -> contextlib.AbstractContextManager[Any]:
    """The program's thread may switch `jax_enable_x64` in the middle of one of our traces."""
    return config.enable_x64(config.enable_x64.value)


def install() -> None:
    """Our compilations are not written to the persistent cache, nor announced to listeners."""
    _mute(compilation_cache, "is_cache_used")
    for module in (monitoring, dispatch):
        for name in ("event", "event_duration_secs", "event_time_span", "scalar"):
            if hasattr(module, f"record_{name}"):
                _mute(module, f"record_{name}")


def _mute(module: Any, name: str) -> None:
    original = getattr(module, name)

    @functools.wraps(original)
    def unless_ours(*args: Any, **kwargs: Any) -> Any:
        return False if guard.thread.ours else original(*args, **kwargs)

    setattr(module, name, unless_ours)

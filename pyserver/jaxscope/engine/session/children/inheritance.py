"""Passing a run on to the Pythons that the program starts, unseen by `os.environ` on either side.

A child finds `startup/sitecustomize.py` on its `PYTHONPATH`. That loads this file, which may
therefore import only what Python has already loaded, and must work from Python 3.7 on.
"""

from __future__ import annotations

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_STARTUP = os.path.join(_HERE, "startup")
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
_PATH, _PARENT, _SEPARATOR = "PYTHONPATH", "JAXSCOPE_PARENT", "\x1f"
_LAUNCHERS = ("sh", "bash", "dash", "zsh", "env")
_putenv, _unsetenv = os.putenv, getattr(os, "unsetenv", lambda name: None)


class Link:
    """What a child knows of the run that it belongs to."""

    def __init__(self, run: str, root: str, store: str, script: str, options: str) -> None:
        self.run, self.root, self.script = run, root, script
        self.store = store
        """The folder whose `.jaxscope/` gets the children's records."""
        self.options = options
        """Words, among `trace-twice` and `ignore-unchecked`."""

    def __str__(self) -> str:
        return _SEPARATOR.join((self.run, self.root, self.store, self.script, self.options))


inherited: Link | None = None
"""From this process's parent."""
link: Link | None = None
"""For this process's children."""
on_child: list[Callable[[], None]] = []
"""Told when the program starts a process."""
_told: set[str] = set()
_start: Callable[[Link], None] | None = None
_is_installed = False


def receive(text: str, start: Callable[[Link], None]) -> None:
    """`start` begins this child's session, once that is due."""
    global inherited, _start
    fields = text.split(_SEPARATOR)
    if len(fields) == 5:
        inherited, _start = Link(*fields), start
        pass_on(inherited)
        sys.meta_path.insert(0, _AwaitingJax)  # type: ignore


def disown() -> None:
    """This process is jaxscope's own, and no part of the program that started it."""
    global inherited
    inherited = None
    pass_on(None)


def pass_on(new: Link | None) -> None:
    """Children that start from now on belong to that run, or to none."""
    global link
    if new is link:
        return
    link = new
    _install()
    # This is the environment that children inherit. `os.environ` is only a copy of it.
    variables = _additions(os.environ.get(_PATH)) if link else os.environ
    for name in (_PATH, _PARENT):
        _putenv(name, variables[name]) if name in variables else _unsetenv(name)


def tell_unwatched(message: str, severity: str = "warning") -> None:
    """Leave a record for the parent, even where the rest of jaxscope cannot be imported."""
    if link is None or message in _told or "ignore-unchecked" in link.options:
        return
    _told.add(message)
    import json

    name = f"{time.time_ns():020d}-{os.getpid()}"
    finding = {"code": "unchecked", "severity": severity, "message": message}
    findings = [{**finding, "file": link.script, "line": 1}]
    run = {"version": 1, "id": name, "parent": link.run, "status": "finished", "findings": findings}
    path = os.path.join(link.store, ".jaxscope", "runs", f"{link.run}+{name}")
    try:
        with open(os.open(path + ".tmp", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(json.dumps(run).encode())
        os.replace(path + ".tmp", path + ".json")
    except OSError:
        return  # The run is over and its store is gone, or the parent says that it cannot save.


def begin_watching() -> None:
    """Start this child's session, unless it has one."""
    # A new list, because another thread's import may be walking the old one.
    sys.meta_path = [finder for finder in sys.meta_path if finder is not _AwaitingJax]
    if inherited is None or _start is None:
        return
    try:
        if sys.version_info[:2] < (3, 10):  # noqa: UP036
            raise ImportError("jaxscope needs Python 3.10")
        if "jaxscope" not in sys.modules:
            import runpy

            runpy.run_path(os.path.join(_PACKAGE, "__main__.py"))["_load_own_package"]()
        _start(inherited)
    except Exception as error:
        tell_unwatched(f"a child process was not watched: {error}, in {sys.executable}")


class _AwaitingJax:
    """An import hook. `import_hook.py` does more, and takes too long to import."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "jax" or cls not in sys.meta_path:
            return None
        others = sys.meta_path[sys.meta_path.index(cls) + 1 :]  # type: ignore
        found = (f.find_spec(name, path, target) for f in others if hasattr(f, "find_spec"))
        spec = next(filter(None, found), None)
        if spec and spec.loader:
            spec.loader = cls(spec.loader)  # type: ignore
        return spec

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        begin_watching()


def _additions(path: str | None) -> dict[str, str]:
    # An empty entry would put the working directory on the child's path.
    ours = _STARTUP + ("" if path is None else os.pathsep + path if path else os.sep)
    return {_PATH: path if path and _STARTUP in path else ours, _PARENT: str(link)}


def _extended(environment: Mapping[Any, Any] | Sequence[bytes]) -> Any:
    if isinstance(environment, list):
        pairs = _extended(dict(entry.split(b"=", 1) for entry in environment))
        return [os.fsencode(f"{name}={value}") for name, value in pairs.items()]
    given = {os.fsdecode(k): os.fsdecode(v) for k, v in environment.items()}  # type: ignore
    return {**given, **_additions(given.get(_PATH))}


def _install() -> None:
    global _is_installed
    if _is_installed:
        return
    _is_installed = True
    replace_function(os, "putenv", _keeping_our_path)
    replace_function(os, "unsetenv", _keeping_our_path)
    replace_function(os, "system", _starting(0, None))
    replace_function(os, "execv", _starting(1, None))
    for name in ("execve", "posix_spawn", "posix_spawnp"):
        replace_function(os, name, _starting(1, 2))
    if os.name == "nt":
        replace_function(__import__("_winapi"), "CreateProcess", _starting(1, 6))
    else:
        replace_function(__import__("_posixsubprocess"), "fork_exec", _starting(0, 5))
        replace_function(sys.modules.get("subprocess"), "_fork_exec", _starting(0, 5))


def replace_function(module: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """Put `wrap(function)` in its place, if this platform has it. It can still be pickled."""
    function = getattr(module, name, None)
    if function is not None:
        wrapper = wrap(function)
        wrapper.__module__, wrapper.__doc__ = module.__name__, function.__doc__
        wrapper.__name__ = wrapper.__qualname__ = name
        wrapper.__wrapped__ = function
        setattr(module, name, wrapper)


def _keeping_our_path(change: Callable[..., None]) -> Callable[..., None]:
    def change_and_keep(name: Any, *value: Any) -> None:
        change(name, *value)
        if link and os.fsdecode(name) == _PATH:
            _putenv(_PATH, _additions(os.fsdecode(value[0]) if value else None)[_PATH])

    return change_and_keep


def _starting(command_at: int, environment_at: int | None) -> Callable[[Any], Any]:
    def wrap(start: Callable[..., Any]) -> Callable[..., Any]:
        def start_linked(*args: Any, **kwargs: Any) -> Any:
            try:
                args = _linked(list(args), command_at, environment_at) if link else args
            except (AttributeError, IndexError, TypeError, ValueError):
                return start(*args, **kwargs)  # It will say what is wrong with them.
            return start(*args, **kwargs)

        return start_linked

    return wrap


def _linked(args: list[Any], command_at: int, environment_at: int | None) -> tuple[Any, ...]:
    for listener in on_child:
        listener()
    obstacle = _obstacle(args[command_at])
    if obstacle:
        tell_unwatched(f"a child Python was not watched: it was started with {obstacle}", "info")
    if environment_at is not None and args[environment_at] is not None:
        args[environment_at] = _extended(args[environment_at])
    return tuple(args)


def _obstacle(command: Any) -> str | None:
    """What in a command line keeps its Python from running `sitecustomize.py`."""
    is_text = isinstance(command, (str, bytes))
    words = [os.fsdecode(word) for word in ([command] if is_text else command)]
    if is_text or os.path.basename(words[0]) in _LAUNCHERS:
        words = " ".join(words).split()
    starts = [n for n, word in enumerate(words) if os.path.basename(word).startswith("python")]
    if not starts:
        return None
    before, after = words[: starts[0]], iter(words[starts[0] + 1 :])
    if any(word.startswith(_PATH + "=") and word.count(_PATH) == 1 for word in before):
        return "`PYTHONPATH=` in its command line. Pass that in `env=`, or add `:$PYTHONPATH`"
    if before[:1] and os.path.basename(before[0]) == "env" and "-i" in before:
        return "`env -i`"
    for word in after:
        if word in ("-W", "-X"):
            next(after, None)
        elif not word.startswith("-") or word[1:2] in ("c", "m"):
            break
        elif word[1:2] not in "WX-" and set(word) & set("IES"):
            return f"`{word}`"
    return None

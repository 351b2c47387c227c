"""A debug run is watched as `jaxscope run` watches, with the debugger's hooks added."""

import atexit
import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from jaxscope.engine.guard import warning_on_failure
from jaxscope.engine.session.session import Session
from jaxscope.model.store import find_root


class DebugSession(Session):
    def __init__(self, command: Sequence[str]) -> None:
        script = command[0] if command and os.path.isfile(command[0]) else None
        super().__init__(find_root(Path.cwd()), command, script)

    def start(self) -> None:
        atexit.register(self._finish_own_process)
        super().start()

    def _finish_own_process(self) -> None:
        if self.is_own_process():
            with warning_on_failure("this run was not saved"):
                self.finish()

    def _attach(self, jax: ModuleType) -> None:
        with warning_on_failure("arrays are shown as plain objects"):
            from jaxscope.debugger.runtime import display

            display.install()
        with warning_on_failure("`jax.debug.print` has no links"):
            from jaxscope.debugger.runtime import console
            from jaxscope.engine.jax_internals import jax_debug

            jax_debug.locate_prints(console.print_with_link)
        with warning_on_failure("breakpoints will not stop in compiled code"):
            from jaxscope.debugger.runtime import breakpoints, follower

            breakpoints.install()
            follower.install(self.project)
        with warning_on_failure("a long stop in sharded code may end the program"):
            from jaxscope.engine.jax_internals import collectives

            collectives.install()
        super()._attach(jax)
        if self._watcher:
            with warning_on_failure("cannot break on NaN"):
                from jaxscope.debugger.runtime import nans

                nans.install(self._watcher, self.project, self._settings)

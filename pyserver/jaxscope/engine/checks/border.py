"""The checks of the border between Python and JAX that are on in every run."""

import sys
from collections.abc import Callable
from dataclasses import replace

from jaxscope.engine import guard
from jaxscope.engine.checks import trace_errors
from jaxscope.engine.checks.key_reuse.check import KeyReuse
from jaxscope.engine.checks.large_constants import LargeConstants
from jaxscope.engine.checks.retrace.check import Retraces
from jaxscope.engine.jax_internals import entries, keys, leaks
from jaxscope.engine.project import Project
from jaxscope.engine.watch.findings import Findings
from jaxscope.engine.watch.ledger import Ledger
from jaxscope.engine.watch.records import Function
from jaxscope.model.findings import Finding

_ERRORS = "explaining the program's error"
# They are no one call's, and come after what is. A wrong result comes before a slow one.
_LAST_FIRST = ("retrace", "large-constant", "key-reuse", "trace-error")


class Border:
    def __init__(
        self, project: Project, ledger: Ledger, findings: Findings, is_thorough: Callable[[], bool]
    ) -> None:
        self._project, self._ledger, self._findings = project, ledger, findings
        self.retraces = Retraces(project)
        self._keys = KeyReuse(project, is_thorough)
        self._has_news = False

    def start(self) -> None:
        self.retraces.start()
        entries.listen(LargeConstants(self._project, self._report, self.retraces.next_call))
        self._ledger.on_function.append(self._adopt)
        with guard.guarded(keys.FEATURE):
            self._keys.start()
        with guard.guarded(_ERRORS):
            leaks.install()

    def restart(self) -> None:
        self.retraces.restart()
        self._keys.restart()

    def died_of(self, error: BaseException) -> None:
        with guard.guarded(_ERRORS):
            if finding := trace_errors.explain(error, self._project):
                self._report(replace(finding, moment=self.retraces.failed_call(error)))

    def digest(self, is_last: bool = False) -> bool:
        """Put what was noticed in words, off the program's thread. True if there is news."""
        with guard.guarded(keys.FEATURE):
            for finding in self._keys.findings():
                self._report(finding)
        with guard.guarded(self.retraces.feature):
            for old, new, compilations in self.retraces.revisions(is_last):
                if old:
                    self._findings.withdraw(old)
                    self._has_news = True
                if new:
                    self._report(new, -compilations)
        has_news, self._has_news = self._has_news, False
        return has_news

    def _adopt(self, function: Function) -> None:
        with guard.guarded(self.retraces.feature):
            self.retraces.adopt(function)
        if keys.FEATURE not in guard.failures:
            self._keys.adopt(function)

    def _report(self, finding: Finding, place: int = 0) -> None:
        call = sys.maxsize - _LAST_FIRST.index(finding.code)
        self._has_news |= self._findings.add(finding, (call, place))

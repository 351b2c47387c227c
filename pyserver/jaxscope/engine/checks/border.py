"""The checks of the border between Python and JAX that are on in every run."""

from collections.abc import Callable

from jaxscope.engine.checks.running import Checks
from jaxscope.engine.project import Project
from jaxscope.engine.watch.findings import Findings
from jaxscope.engine.watch.ledger import Ledger


class Border(Checks):
    def __init__(
        self, project: Project, ledger: Ledger, findings: Findings, is_thorough: Callable[[], bool]
    ) -> None:
        super().__init__(project, findings, is_thorough)
        self.retraces, self.died_of, self.digest = self.compilations, self.on_error, self.poll
        ledger.on_function.append(self.on_function)

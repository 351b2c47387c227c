"""Gathering the findings of all tests and workers, for the terminal and as one run in the store."""

import time
from collections import defaultdict
from dataclasses import replace
from typing import Any

import pytest

from jaxscope.cli.terminal import finding_text, summary_text
from jaxscope.engine import guard
from jaxscope.model.codec import decode
from jaxscope.model.findings import Severity, is_at_least
from jaxscope.model.merging import merge_runs, mistake_of
from jaxscope.model.runs import Run
from jaxscope.model.store import Store, StoreError, find_root, new_run_id

_MAX_TESTS_NAMED = 5


class Summary:
    def __init__(self, config: pytest.Config, fail_on: Severity | None) -> None:
        self._config = config
        self._fail_on: Severity | None = fail_on
        self.root = find_root(config.invocation_params.dir)
        self.command = ("-m", "pytest", *map(str, config.invocation_params.args))
        self._run = Run(new_run_id(), self.command, time.time())
        self._store: Store | None = Store(self.root)
        self._tests: dict[object, dict[str, None]] = defaultdict(dict)
        """The tests that caused each mistake, in order."""
        self._fails_outside_tests = False
        self.is_within_a_run = False
        """`jaxscope run` or the debugger then stores all that this process sees."""

    def fails(self, run: Run) -> bool:
        return any(is_at_least(finding, self._fail_on) for finding in run.findings)

    def add_parts(self, parts: list[Run]) -> None:
        """What one process saw besides its tests' findings."""
        for part in parts:
            self._fails_outside_tests |= self.fails(part)
            self._run = merge_runs(self._run, part)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(report, "jaxscope") or self._is_worker():
            return
        with guard.guarded("gathering findings"):
            run, known = decode(Run, vars(report)["jaxscope"]), len(self._tests)
            self._run = merge_runs(self._run, replace(run, calls=0))
            for finding in run.findings:
                self._tests[mistake_of(finding)][report.nodeid] = None
            if len(self._tests) > known:
                self._save()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        with guard.guarded("gathering findings"):
            parts = getattr(node, "workeroutput", {}).pop("jaxscope", ())
            self.add_parts([decode(Run, part) for part in parts])

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._is_worker():
            return
        # An error at collection, or an interruption, leaves tests that did not run.
        has_run = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        ended_by = None if has_run else f"status {int(session.exitstatus)}"
        self._run = replace(self._run, status="finished", ended_by=ended_by)
        # `--collect-only` says nothing of the tests, and must not clear their markers.
        if self._run.jax and not self._config.option.collectonly:
            with guard.guarded("writing the report"):
                self._save()
        if self._fails_outside_tests and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        run, colour = self._run, terminalreporter.hasmarkup
        terminalreporter.section("jaxscope")
        for finding in run.findings:
            terminalreporter.line(finding_text(finding, run, self.root, colour))
            tests = list(self._tests.get(mistake_of(finding), ()))
            for test in tests[:_MAX_TESTS_NAMED] or ["none: it came between tests, or at import"]:
                terminalreporter.line(f"test: {test}")
            if len(tests) > _MAX_TESTS_NAMED:
                terminalreporter.line(f"test: and {len(tests) - _MAX_TESTS_NAMED:,} more")
            terminalreporter.line("")
        terminalreporter.line(summary_text(run, self.root))

    def _is_worker(self) -> bool:
        return hasattr(self._config, "workerinput")

    def _save(self) -> None:
        if self.is_within_a_run and not self._config.pluginmanager.has_plugin("dsession"):
            return
        try:
            if self._store:
                self._store.write(self._run)
        except StoreError as error:
            self._store = None
            guard.warn(f"warning: {error}")

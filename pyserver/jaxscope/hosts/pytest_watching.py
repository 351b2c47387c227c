"""Watching tests, in the process that runs them. Findings leave it inside pytest's reports."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

import pytest

from jaxscope.cli.terminal import finding_text
from jaxscope.engine import guard
from jaxscope.engine.session.sections import Section, Sections
from jaxscope.hosts.pytest_summary import Summary
from jaxscope.model.codec import encode
from jaxscope.model.codes import codes
from jaxscope.model.runs import Run

Wrapper = Generator[None, Any, None]


class Watching:
    """A test's setup and call are one section, as a fixture's values are for the call to use."""

    def __init__(self, config: pytest.Config, summary: Summary, trace_twice: bool) -> None:
        self._config, self._summary, self._trace_twice = config, summary, trace_twice
        self._sections = Sections.of_process(summary.root, summary.command, stored=False)
        summary.is_within_a_run = self._sections.is_within_a_run
        self._sections.when_watching(lambda w: setattr(w.captures, "saves_samples", False))
        self._section: Section | None = self._sections.begin(trace_twice)
        self._is_phase_over = False
        self._outside_tests: list[Run] = []
        config.add_cleanup(self._end_outside_test)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self._config.pluginmanager.has_plugin("dsession"):
            self._sections.leave_children_alone()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Wrapper:
        self._end_outside_test()
        yield from self._watch_phase()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Wrapper:
        yield from self._watch_phase()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Wrapper:
        yield from self._watch_phase()

    def _watch_phase(self) -> Wrapper:
        self._section = self._section or self._sections.begin(self._trace_twice)
        # Subtests are reported from the midst of a phase.
        self._is_phase_over = False
        yield
        self._is_phase_over = True

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Wrapper:
        report: pytest.TestReport = (yield).get_result()
        if not self._is_phase_over or (call.when == "setup" and report.passed):
            return
        with guard.guarded("reporting a test's findings"):
            if run := self._end(call.excinfo.value if call.excinfo and report.failed else None):
                self._attach(_without_ignored(run, item), item, report)

    def _attach(self, run: Run, item: pytest.Item, report: pytest.TestReport) -> None:
        if not run.findings:
            return
        # xdist carries a report's plain attributes to the process that prints it.
        vars(report)["jaxscope"] = encode(run)
        text = "\n\n".join(finding_text(f, run, self._summary.root) for f in run.findings)
        if report.passed and not hasattr(report, "wasxfail") and self._summary.fails(run):
            report.outcome, report.longrepr = "failed", text
        else:
            report.sections.append(("jaxscope", text))
        for finding in run.findings:
            place = f"{finding.file}:{finding.line}: " if finding.file else ""
            entry = "jaxscope", f"{place}{finding.severity}[{finding.code}]: {finding.message}"
            item.user_properties.append(entry)
            report.user_properties.append(entry)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        with guard.guarded("writing the report"):
            self._end_outside_test()
            parts = [*self._outside_tests, replace(self._sections.session.snapshot(), findings=())]
            if (output := getattr(self._config, "workeroutput", None)) is not None:
                output["jaxscope"] = encode(parts)
            else:
                self._summary.add_parts(parts)

    def _end_outside_test(self) -> None:
        if (run := self._end()) and run.findings:
            self._outside_tests.append(replace(run, calls=0))

    def _end(self, error: BaseException | None = None) -> Run | None:
        section, self._section = self._section, None
        return section and self._sections.end(section, error)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        for item in items:
            for marker in item.iter_markers("jaxscope_ignore"):
                if marker.kwargs or any(code not in codes() for code in marker.args):
                    raise pytest.UsageError(
                        f"{item.nodeid}: `jaxscope_ignore` takes codes, each as an argument. "
                        f"Choose from: {', '.join(codes())}."
                    )


def _without_ignored(run: Run, item: pytest.Item) -> Run:
    markers = item.iter_markers("jaxscope_ignore")
    ignored = {code for marker in markers for code in marker.args or codes()}
    return replace(run, findings=tuple(f for f in run.findings if f.code not in ignored))

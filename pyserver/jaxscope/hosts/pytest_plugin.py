"""The entry point that pytest loads in every run. Without `--jaxscope` it loads nothing more."""

import argparse

import pytest

from jaxscope.model.findings import SEVERITIES


def pytest_addoption(parser: "pytest.Parser") -> None:
    group = parser.getgroup("jaxscope", "finding NaNs and other JAX faults")
    group.addoption(
        "--jaxscope", action="store_true", help="add findings to the test that caused them"
    )
    group.addoption(
        "--jaxscope-fail-on",
        choices=SEVERITIES,
        metavar="LEVEL",
        help="as --jaxscope, and fail a test on a finding of this severity or worse: "
        "error, warning or info",
    )
    group.addoption(
        "--jaxscope-trace-twice",
        action="store_true",
        help="as --jaxscope, and trace each compiled function again, to find frozen side effects",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: "pytest.Config") -> None:
    """A conftest.py may well compile something."""
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: "pytest.Config") -> None:
    config.addinivalue_line(
        "markers",
        "jaxscope_ignore(*codes): leave out this test's findings with these codes, or all",
    )
    _start(config, config.option)


def _start(config: "pytest.Config", options: argparse.Namespace) -> None:
    is_wanted = options.jaxscope or options.jaxscope_fail_on or options.jaxscope_trace_twice
    if is_wanted and not config.pluginmanager.has_plugin("jaxscope-watching"):
        from jaxscope.hosts.pytest_summary import Summary
        from jaxscope.hosts.pytest_watching import Watching

        summary = Summary(config, options.jaxscope_fail_on)
        watching = Watching(config, summary, options.jaxscope_trace_twice)
        config.pluginmanager.register(summary, "jaxscope-summary")
        config.pluginmanager.register(watching, "jaxscope-watching")

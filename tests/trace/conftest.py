import asyncio
import sys
import textwrap

import pytest

from jaxscope.server.tracing.worker import Worker
from jaxscope.source.functions import parse
from jaxscope.source.traces import Request

PRELUDE = "import jax\nimport jax.numpy as jnp\n"


@pytest.fixture(scope="session")
def ask():
    """Send a request to one real worker, which all tests share."""
    loop, worker = asyncio.new_event_loop(), Worker(sys.executable)
    yield lambda request: loop.run_until_complete(worker.trace(request))
    loop.run_until_complete(worker.stop())
    loop.close()


@pytest.fixture
def trace(ask, tmp_path):
    """Write a project whose script starts with two lines of imports, and trace one function."""

    def trace(script, name="f", files=None, at="main.py", **options):
        text = PRELUDE + textwrap.dedent(script).lstrip("\n")
        for file, content in {at: text, **(files or {})}.items():
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text(textwrap.dedent(content), encoding="utf-8")
        line = next(f for f in parse(text).functions if f.qualified_name == name).node.lineno
        return ask(Request(str(tmp_path / at), line, str(tmp_path), **options))

    return trace

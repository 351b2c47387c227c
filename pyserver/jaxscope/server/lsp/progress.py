"""The protocol's own progress report, for work that turns out to be slow."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator

from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.lsp.server import LanguageServer

_QUIET_SECONDS = 0.5


@contextlib.asynccontextmanager
async def progress(server: LanguageServer, title: str, is_wanted: bool) -> AsyncIterator[None]:
    window, reports, done = (
        server.client_capabilities.window,
        server.work_done_progress,
        asyncio.Event(),
    )

    async def report() -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(done.wait(), _QUIET_SECONDS)
            return
        with contextlib.suppress(JsonRpcException):
            await reports.create_async(token := f"jaxscope-{uuid.uuid4()}")
            reports.begin(token, types.WorkDoneProgressBegin(title))
            await done.wait()
            reports.end(token, types.WorkDoneProgressEnd())
            reports.tokens.pop(token, None)

    if is_wanted and window and window.work_done_progress:
        _reporting.add(task := asyncio.create_task(report()))
        task.add_done_callback(_reporting.discard)
    try:
        yield
    finally:
        done.set()


_reporting: set[asyncio.Task[None]] = set()

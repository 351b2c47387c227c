"""Replays many edits in one go: each call is a fork of this process, which saves the imports.

Reads `{name: [capture, {file: text}]}` on stdin, and prints each replay as JSON.
"""

import contextlib
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

from jaxscope.engine.session import replay_call, replay_worker  # noqa: F401
from jaxscope.engine.watch import watcher  # noqa: F401
from jaxscope.model.codec import decode, encode
from jaxscope.model.replays import ReplayResult
from jaxscope.replay import calls
from jaxscope.replay.replaying import replay

known = {}


@contextlib.contextmanager
def forked(request, capture):
    key = json.dumps(encode(request))
    if key not in known:
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                os.dup2(2, 1)
                os.environ.update(calls.environment_of(capture))
                with open(writing, "w") as answer:
                    json.dump(encode(replay_worker.replay_call(request)), answer)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.close(writing)
        with open(reading) as answer:
            known[key] = decode(ReplayResult, json.load(answer))
        os.waitpid(child, 0)
    yield lambda: known[key]


if __name__ == "__main__":
    for library in sys.argv[1:]:
        importlib.import_module(library)
    calls.started, root, results = forked, Path.cwd(), {}
    for name, (capture, texts) in json.load(sys.stdin).items():
        texts = {str(root / file): text for file, text in texts.items()}
        results[name] = encode(replay(Path(capture), root, texts))
    print(json.dumps(results))

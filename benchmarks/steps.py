"""One of `workloads.py`, trained for four seconds. It knows nothing of jaxscope.

python steps.py MODEL [FOLDER]    With a folder, it takes a trace of its own instead.
"""

import contextlib
import sys
import time

import jax
from workloads import MODELS, training_step

loss, params, batch = MODELS[sys.argv[1]]()
step, count, is_traced = jax.jit(training_step(loss)), 0, len(sys.argv) > 2
params, _ = jax.block_until_ready(step(params, batch))
with jax.profiler.trace(sys.argv[2]) if is_traced else contextlib.nullcontext():
    start = time.perf_counter()
    while count < 20 if is_traced else time.perf_counter() < start + 4:
        params, _ = step(params, batch)
        count += 1
    jax.block_until_ready(params)
    print((time.perf_counter() - start) / count)

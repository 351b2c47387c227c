"""`jaxscope profile` against the plain step, XLA's figure for memory, and XProf.

python benchmarks/time_by_line.py [steps] [xprof]    The second needs `pip install xprof`.
"""

import importlib
import json
import re
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

from measuring import JAXSCOPE, REPORT, measure_python
from real_size import header, row

from jaxscope.model.packing import unpack
from jaxscope.model.store import Store

HERE, TURNS, TOP = Path(__file__).parent.absolute(), 3, 10
PROFILE = *JAXSCOPE, "profile", *REPORT
PROGRAMS = {
    **{name: (HERE / "steps.py", name) for name in ("mlp", "rnn", "transformer")},
    "25M parameters": (HERE / "large_model.py", "unrolled", "donating", 25, 12, "none"),
    "25M, scanned and sharded": (HERE / "large_model.py", "scanned", "donating", 25, 12, "none"),
}
UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6}


def steps(folder: Path) -> None:
    header("Model", "Plain step", "Profiled step", "Sum of lines", "Peak", "Sum of lines")
    for name, program in PROGRAMS.items():
        plain, reports = [], []
        for _ in range(TURNS):
            plain.append(float(measure_python(folder, *program).output.split()[-1]))
            reports.append(measure_python(folder, *PROFILE, *program).report)
        seconds, peak = statistics.median(plain), reports[0]["step"]["peak_bytes"]
        profiled = statistics.median(each["step"]["seconds"] for each in reports)
        total = statistics.median(sum(x["seconds"] for x in each["lines"]) for each in reports)
        held = sum(line["peak_bytes"] for line in reports[0]["lines"])
        ratios = f"{profiled / seconds:.2f}×", f"{total / seconds:.2f}×"
        row(name, f"{seconds * 1e3:.3g} ms", *ratios, f"{peak / 1e6:.3g} MB", f"{held / peak:.2f}×")


def xprof(folder: Path) -> None:
    """For a CPU's trace, only its trace viewer has the instructions."""
    convert = importlib.import_module("xprof.convert.raw_to_tool_data").xspace_to_tool_data
    header("Model", "The slowest is the same", f"In common, of the {TOP} slowest")
    programs = {name: (HERE / "steps.py", name, name) for name in ("mlp", "rnn", "transformer")}
    for name, program in programs.items():
        measure_python(folder, *PROFILE, *program)
        step = Store(folder).read(Store(folder).profile).step
        assert step and step.hlo and "took itself" in step.notes[0]
        timed = re.findall(
            r"/\* ([\d.,]+) (\S?s)\b.*?\*/ (?:ROOT )?%([\w.-]+)", unpack(step.hlo) or ""
        )
        ours = Counter({op: float(n.replace(",", "")) * UNITS[unit] for n, unit, op in timed})
        traces = [str(path) for path in (folder / name).glob("plugins/profile/*/*.xplane.pb")]
        theirs: Counter[str] = Counter()
        for event in json.loads(convert(traces, "trace_viewer", {})[0])["traceEvents"]:
            op = event.get("args", {}).get("hlo_op")
            if op and not op.startswith(("while", "call")):
                theirs[op] += event.get("dur", 0)
        first, second = ([op for op, _ in each.most_common(TOP)] for each in (ours, theirs))
        row(name, "yes" if first[0] == second[0] else "no", str(len({*first} & {*second})))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["steps"]:
        with tempfile.TemporaryDirectory() as scratch:
            (Path(scratch) / "pyproject.toml").touch()
            {"steps": steps, "xprof": xprof}[part](Path(scratch))

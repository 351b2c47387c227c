import json
from pathlib import Path

import jsonschema
import pytest

from jaxscope.model.findings import Finding, Frame, Span
from jaxscope.model.runs import Run
from jaxscope.model.store import Store
from programs import PRELUDE, jaxscope

# The standard's schema, as Microsoft's SARIF tools ship it.
SCHEMA = (
    Path(__file__).parents[2]
    / "node_modules/@microsoft/jest-sarif/lib/schemas/sarif-2.1.0-rtm.5.json"
)
PROGRAM = """\
def distance(x):
    é = (x * x).sum(); return jnp.sqrt(é)
print(jax.jit(jax.grad(distance))(jnp.zeros(3)))
"""


def test_sarif_follows_its_schema_and_points_at_the_expression(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "my [v2].py").write_text(PRELUDE + PROGRAM, encoding="utf-8")
    ran = jaxscope(tmp_path, "run", "--sarif", "run.sarif", "my [v2].py")
    again = jaxscope(tmp_path, "report", "--sarif", "again.sarif", "--fail-on", "warning")
    assert (ran.returncode, again.returncode) == (0, 1)
    log = json.loads((tmp_path / "run.sarif").read_text())
    assert log == json.loads((tmp_path / "again.sarif").read_text())

    schema = json.loads(SCHEMA.read_text(encoding="utf-8"))
    jsonschema.validate(log, schema)
    (result,) = log["runs"][0]["results"]
    assert (result["ruleId"], result["level"], result["properties"]) == (
        "nan",
        "error",
        {"pass": "backward"},
    )
    place = result["locations"][0]["physicalLocation"]
    assert place["artifactLocation"] == {"uri": "my%20%5Bv2%5D.py", "uriBaseId": "SRCROOT"}
    region = place["region"]
    line = (PRELUDE + PROGRAM).split("\n")[region["startLine"] - 1]
    assert line[region["startColumn"] - 1 : region["endColumn"] - 1] == "jnp.sqrt(é)"
    assert result["fixes"] and result["relatedLocations"]

    result["level"] = "info"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(log, schema)


def test_a_stack_and_a_gap_in_the_terminal_and_in_sarif(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    here = Span("m.py", 2, 4, 2, 9)
    calls = Frame(Span("m.py", 9), "<module>"), Frame(Span("m.py", 5), "step"), Frame(here, "loss")
    findings = (
        Finding("nan", "error", here, "deep", stack=calls),
        Finding("retrace", "warning", here, "shallow", stack=calls[-1:]),
        Finding("unchecked", "info", Span("m.py", 1), "`f` has no statistics: it is too slow"),
    )
    Store(tmp_path).write(Run("0", status="finished", jax="0.6.2", calls=2, findings=findings))
    lines = jaxscope(tmp_path, "report", "--sarif", "r.sarif").stdout.splitlines()
    assert [line for line in lines if "from" in line] == ["from: m.py:5 in `step`", "from: m.py:9"]
    assert lines[-1].endswith("in 2 calls; not everything was checked: `f` has no statistics")
    log = json.loads((tmp_path / "r.sarif").read_text())
    jsonschema.validate(log, json.loads(SCHEMA.read_text(encoding="utf-8")))
    (stack,) = log["runs"][0]["results"][0]["stacks"]
    names = [frame["location"]["logicalLocations"][0]["name"] for frame in stack["frames"]]
    assert names == ["loss", "step", "<module>"]

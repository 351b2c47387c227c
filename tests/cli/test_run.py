"""`jaxscope run` and `report`, as a shell sees them."""

import json
import re
import sys
from pathlib import Path

import pytest

from jaxscope import bundle
from programs import PRELUDE, jaxscope, python

EXAMPLES = Path(__file__).parents[2] / "examples"
LOG_OF_NEGATIVE = (
    PRELUDE
    + "def loss(x):\n    return jnp.log(x - 2).sum()\nprint(jax.jit(loss)(jnp.ones(3)), flush=True)\n"
)
INTROSPECTION = """\
"The docstring."
import sys
print(sys.argv, sys.path, __name__, __file__, __doc__, __package__, getattr(__spec__, "name", None))
print(sorted(globals()), sys.modules["__main__"].__dict__ is globals(), "jax" in sys.modules)
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    return tmp_path


def test_the_report_in_a_terminal_and_again_later(project):
    (project / "sub").mkdir()
    (project / "sub/train.py").write_text(LOG_OF_NEGATIVE)
    ran = jaxscope(project / "sub", "run", "--fail-on", "error", "--json", "first.json", "train.py")
    assert (ran.returncode, ran.stdout) == (1, "nan\n")
    columns = sys.version_info >= (3, 11)
    assert ran.stderr.splitlines()[1:5] == [
        "error[nan]: `log` produced NaN from a negative input",
        " --> train.py:3" + ":12" * columns,
        "3 |     return jnp.log(x - 2).sum()",
        f"  |     {' ' * 7 + '^' * 14 if columns else '^' * 27} 3 of 3 inputs are negative",
    ]
    again = jaxscope(project / "sub", "report", "--json", "second.json")
    assert again.stdout == ran.stderr
    report = json.loads((project / "sub/first.json").read_text())
    assert report == json.loads((project / "sub/second.json").read_text())
    assert (report["version"], report["findings"][0]["file"]) == (1, "sub/train.py")
    assert (project / ".jaxscope/.gitignore").read_text() == "*\n"


def test_what_is_shared_and_who_can_read_the_store(project):
    (project / ".jaxscope/runs").mkdir(parents=True)
    for folder in (".jaxscope", ".jaxscope/runs"):
        (project / folder).chmod(0o777)
    (project / "main.py").write_text(LOG_OF_NEGATIVE + "KEY = 'hunter1'\n")
    outputs = "--json", "r.json", "--sarif", "r.sarif"
    jaxscope(project, "run", *outputs, "main.py", "--token=hunter2", umask=0)
    jaxscope(project, "replay", "--json", "replay.json")
    for name in ("r.json", "r.sarif", "replay.json"):
        assert "hunter" not in (project / name).read_text()
    report = json.loads((project / "r.json").read_text())
    assert report["command"] == ["main.py"]
    assert report["sources"] == {"main.py": "\n\n    return jnp.log(x - 2).sum()"}
    stored = [project / ".jaxscope", *(project / ".jaxscope").rglob("*")]
    assert any(path.suffix == ".npz" for path in stored)
    assert {path.stat().st_mode & 0o777 for path in stored} == {0o700, 0o600}


def test_an_argument_that_a_finding_quotes_is_not_shared(project):
    (project / "main.py").write_text(
        PRELUDE + "import sys\ntag = jax.jit(lambda x, name: x, static_argnums=1)\n"
        "for name in sys.argv[1:] * 2: tag(1.0, name)\n"
    )
    secrets = [f"hunter{n}" + "x" * 30 * (n % 2) for n in range(12)]
    done = jaxscope(project, "run", "--json", "r.json", "--sarif", "r.sarif", "main.py", *secrets)
    assert "'hunter" in done.stderr
    for name in ("r.json", "r.sarif"):
        text = (project / name).read_text()
        assert "'...'" in text and "hunter" not in text and "xxx" not in text


def test_the_demo(project):
    ran = jaxscope(project, "run", "--json", "r.json", EXAMPLES / "train_embeddings.py")
    (finding,) = json.loads((project / "r.json").read_text())["findings"]
    line = (EXAMPLES / "train_embeddings.py").read_text().split("\n")[finding["line"] - 1]
    assert (ran.returncode, finding["pass"], finding["cause"]) == (0, "backward", "norm-at-zero")
    assert "jnp.sqrt" in line


@pytest.mark.parametrize("target", [["tool/__main__.py"], ["tool"], ["-m", "tool"]])
@pytest.mark.parametrize("launcher", [["-m", "jaxscope"], [str(bundle.PACKAGE)]])
def test_the_program_sees_what_python_gives_it(project, target, launcher):
    (project / "tool").mkdir()
    (project / "tool/__main__.py").write_text(INTROSPECTION)
    arguments = [*target, "--json", "-m", "--", "a b"]
    assert (
        python(project, *launcher, "run", *arguments).stdout == python(project, *arguments).stdout
    )


@pytest.mark.parametrize(
    "source",
    [
        "raise SystemExit(3)",
        "raise SystemExit('no data')",
        "def broken(:\n",
        "import not_installed",
        "raise KeyboardInterrupt",
        PRELUDE
        + "def f(x):\n    y = x + 1\n    return y @ jnp.ones(2)\njax.jit(jax.grad(f))(jnp.ones(3))",
    ],
)
def test_a_programs_own_end_keeps_its_traceback_and_status(project, source):
    (project / "main.py").write_text(source)
    plain, watched = python(project, "main.py"), jaxscope(project, "run", "main.py")
    assert watched.returncode == plain.returncode != 0
    report = r"(\nerror\[trace-error\]: incompatible shapes.*|jaxscope: the program (crash|was)[^\n]*\n)\Z"
    assert re.sub(report, "", watched.stderr, flags=re.DOTALL) == plain.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.py"], "there is no file"),
        (["run"], "name a script to run"),
        (["run", "--json", "no/such/r.json", "pyproject.toml"], "a folder that exists"),
        (["run", "--fail-on", "always", "pyproject.toml"], "invalid choice"),
        (["report"], "jaxscope run SCRIPT"),
    ],
)
def test_bad_command_line(project, arguments, message):
    done = jaxscope(project, *arguments)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_missing_and_too_old_jax(project):
    (project / "main.py").write_text("import jax\nprint('ran')")
    missing = python(project, "-S", str(bundle.PACKAGE), "run", "main.py")
    assert missing.returncode == 1
    assert f"JAX is missing from {sys.executable}" in missing.stderr
    (project / "jax.py").write_text("__version__, __version_info__ = '0.4.1', (0, 4, 1)")
    old = jaxscope(project, "run", "main.py")
    assert (old.returncode, old.stdout) == (0, "ran\n")
    assert "warning[unchecked]: nothing was watched: JAX 0.4.1 is too old. Upgrade" in old.stderr


def test_bad_settings_and_a_store_that_cannot_be_written(project):
    (project / "pyproject.toml").write_text('[tool.jaxscope]\nignore = "nan"\nspeed = 1\n')
    (project / ".jaxscope").write_text("in the way")
    (project / "main.py").write_text(LOG_OF_NEGATIVE)
    done = jaxscope(project, "run", "main.py")
    assert (done.returncode, done.stdout) == (0, "nan\n")
    for told in (
        "must be a list of strings",
        "`speed` under",
        "cannot save this run",
        "error[nan]",
    ):
        assert done.stderr.count(told) == 1


def test_source_as_people_save_it(project):
    text = (
        "# coding: latin-1\n"
        + PRELUDE
        + "def f(é):\n\tü = 'ÿ'; ñ = jnp.log(é)\n\treturn ñ\nprint(jax.jit(f)(-1.0))\n"
    )
    (project / "my [v2] model.py").write_bytes(text.replace("\n", "\r\n").encode("latin-1"))
    jaxscope(project, "run", "--json", "r.json", "my [v2] model.py")
    report = json.loads((project / "r.json").read_text())
    (finding,) = report["findings"]
    assert (finding["file"], finding["line"]) == ("my [v2] model.py", 4)
    assert finding["column"] == (14 if sys.version_info >= (3, 11) else None)
    assert [(v["name"], v["column"], v["end_column"]) for v in report["values"]][:2] == [
        ("é", 6, 7),
        ("ñ", 10, 11),
    ]


def test_doctor(project):
    done = jaxscope(project, "doctor")
    assert done.returncode == 0, done.stdout
    assert sys.executable in done.stdout
    assert done.stdout.count("\nok ") == 18

"""The wheel and the git URL each find a NaN, in an environment that knows nothing of the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UV = ROOT / ".tools/uv/bin/uv"
PROGRAM = """import jax, jax.numpy as jnp, jaxscope
def norm(x):
    return jnp.sqrt(jnp.sum(x * x))
print(jaxscope.__file__, jax.jit(jax.grad(norm))(jnp.zeros(3)))
"""


def call(*command, cwd):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What a clone would have, with the edits that are not committed yet."""
    folder = tmp_path_factory.mktemp("clone")
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for file in filter(lambda file: (ROOT / file).is_file(), listed.split("\0")):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, folder / file)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    call("git", "init", cwd=folder)
    call("git", "add", ".", cwd=folder)
    call("git", *author, "commit", "--no-gpg-sign", "--no-verify", "-m", "Test", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, so that is tested too."""
    folder = tmp_path_factory.mktemp("dist")
    call(UV, "build", "--python", sys.executable, "-o", folder, cwd=repository)
    [path] = folder.glob("*.whl")
    return path


def test_the_wheel_has_the_whole_package(repository, wheel):
    source = repository / "pyserver"
    files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name} == files


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_finds_a_nan(repository, wheel, tmp_path, way):
    environment, work = tmp_path / "an env", tmp_path / "work"
    venv.create(environment, symlinks=True)
    package = wheel if way == "wheel" else f"git+{repository.as_uri()}"
    call(UV, "pip", "install", "--no-deps", "--python", environment, package, cwd=tmp_path)
    # Borrows JAX. The `.pth` file that leads from there to the checkout is not read.
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    work.mkdir()
    (work / "main.py").write_text(PROGRAM)

    jaxscope = environment / "bin/jaxscope"
    assert str(packages) in call(jaxscope, "run", "--json", "r.json", "main.py", cwd=work)
    [finding] = json.loads((work / "r.json").read_text())["findings"]
    assert (finding["code"], finding["line"], finding["pass"]) == ("nan", 3, "backward")
    if way == "wheel":
        assert "x:f32[3]" in call(jaxscope, "show", "main.py:norm", cwd=work)

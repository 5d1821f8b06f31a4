"""The built wheel is complete and works outside the checkout, and the package imports no extra."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EXTRAS = {"jax", "cupy", "torch", "ase", "matplotlib", "tqdm", "threadpoolctl"}

SECOND_DERIVATIVE = """
import stagejit as sj

x = sj.tensor([2.0], requires_grad=True)
(slope,) = sj.grad(sj.compile(lambda x: x**3, nderivs=2)(x).sum(), [x], create_graph=True)
slope.sum().backward()
print(x.grad.item(), sj.counters().native_calls, sj.__file__, sep="\\n")
"""


def python(*args, cwd, **environment):
    run = subprocess.run([sys.executable, *args], cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def pip(command, *args, cwd):
    python("-m", "pip", command, "--no-deps", "--no-index", "--disable-pip-version-check", *args, cwd=cwd)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, so that the checkout's leftovers can't reach the wheel, nor the build's the checkout."""
    pytest.importorskip("setuptools", minversion="77")
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "stagejit", source / "stagejit", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip("wheel", "--no-build-isolation", "--wheel-dir", "dist", ".", cwd=source)
    (path,) = source.glob("dist/*.whl")
    return path


def test_wheel_holds_every_module_and_the_licence(wheel):
    modules = {path.relative_to(ROOT).as_posix() for path in (ROOT / "stagejit").rglob("*.py")}
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name for name in names if ".dist-info/" not in name} == modules | {"stagejit/py.typed"}
    assert any(name.endswith("/LICENSE") for name in names)


def test_wheel_installs_and_runs_outside_the_checkout(wheel, tmp_path):
    site = tmp_path / "site"
    pip("install", "--no-compile", "--target", site, wheel, cwd=tmp_path)
    curvature, native_calls, origin = python("-c", SECOND_DERIVATIVE, cwd=tmp_path, PYTHONPATH=str(site)).splitlines()
    assert float(curvature) == 12.0
    assert int(native_calls) > 0
    assert Path(origin).is_relative_to(site)


def test_import_loads_no_extra():
    loaded = set(python("-c", "import sys, stagejit; print(*sys.modules)", cwd=ROOT).split())
    assert "stagejit" in loaded
    assert not loaded & EXTRAS

"""Options under which XLA compiles faster, for tests that don't depend on its optimisations."""

from importlib.metadata import version

import pytest
from extras import is_installed

OPTIONS = {"xla_backend_optimization_level": 0}
if is_installed("jaxlib") and version("jaxlib").startswith("0.10."):  # later releases refuse this option
    OPTIONS["xla_cpu_use_fusion_emitters"] = False
FLAGS = " ".join(f"--{name}={str(value).lower()}" for name, value in OPTIONS.items())


def compile_quickly(monkeypatch):
    """`jax.jit` takes options only at the top level, and eager operations take none."""
    compiler = pytest.importorskip("jax._src.compiler")
    original = compiler.get_compile_options
    monkeypatch.setattr(
        compiler, "get_compile_options", lambda **given: original(**given | {"env_options_overrides": dict(OPTIONS)})
    )

"""Options under which XLA compiles five times as fast, for tests that don't depend on its optimisations."""

import pytest

OPTIONS = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 0}
FLAGS = " ".join(f"--{name}={str(value).lower()}" for name, value in OPTIONS.items())


def compile_quickly(monkeypatch):
    """`jax.jit` takes options only at the top level, and eager operations take none."""
    compiler = pytest.importorskip("jax._src.compiler")
    original = compiler.get_compile_options
    monkeypatch.setattr(
        compiler, "get_compile_options", lambda **given: original(**given | {"env_options_overrides": dict(OPTIONS)})
    )

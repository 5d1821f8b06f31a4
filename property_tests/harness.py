"""Settings for the properties, and ways to run a program that prove it ran compiled."""

import os
from collections.abc import Callable
from typing import Any

from hypothesis import HealthCheck, Phase, settings

import stagejit as sj
from stagejit.testing.program import Program, derivatives

_FUZZ = int(os.environ.get("STAGEJIT_FUZZ") or 0)
BACKENDS = tuple(os.environ.get("STAGEJIT_TEST_BACKENDS", "numpy,cpu").split(","))


def examples(count: int) -> settings:
    return settings(
        max_examples=count * max(1, _FUZZ),
        derandomize=not _FUZZ,
        phases=list(Phase) if _FUZZ else [Phase.explicit, Phase.generate],  # shrinking takes minutes
        database=None,
        deadline=None,
        print_blob=True,
        suppress_health_check=list(HealthCheck),
    )


def _hitting(compiled: Any) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        with sj.testing.assert_compiled(compiled):
            return compiled(*arguments)

    return call


def staged(program: Program, by_outputs: bool = False, **options: Any) -> Callable[[], list[sj.Tensor]]:
    """Differentiates the compiled function from outside. It is traced on other data, so nothing can be frozen in."""
    compiled = sj.compile(program.function, **options)
    compiled(*program.arguments(program.tensors(draw=1)))
    return lambda: derivatives(program, _hitting(compiled), program.tensors(), by_outputs)


def whole(program: Program, by_outputs: bool = False, **options: Any) -> Callable[[], list[sj.Tensor]]:
    """Compiles the function together with its derivatives."""
    compiled = sj.compile(lambda *leaves: derivatives(program, program.function, leaves, by_outputs), **options)
    compiled(*program.tensors(draw=1))
    return lambda: _hitting(compiled)(*program.tensors())


def eager(program: Program, by_outputs: bool = False) -> list[sj.Tensor]:
    return derivatives(program, program.function, program.tensors(), by_outputs)

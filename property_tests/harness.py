"""Settings for the properties, and ways to run a program that prove it ran compiled."""

import os
from collections.abc import Callable, Collection, Iterator
from random import Random
from typing import Any

from hypothesis import HealthCheck, Phase, settings

import stagejit as sj
from stagejit.testing.program import GeneratedProgram, Step, derivatives
from stagejit.testing.writers import small_program

_FUZZ = int(os.environ.get("STAGEJIT_FUZZ") or 0)
_MOST_TRIES_FOR_EACH = 2000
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


def seeds(count: int) -> range:
    """Fixed seeds or, when fuzzing, more of them, drawn afresh. The workers of one run draw the same ones."""
    first = Random(os.environ.get("PYTEST_XDIST_TESTRUNUID")).randrange(2**32) if _FUZZ else 0
    return range(first, first + count * max(1, _FUZZ))


def programs_with(
    operations: Collection[str], count: int, write: Any = small_program, program_of: Any = lambda made: made
) -> Iterator[Any]:
    """`count` results of `write`, each with a program whose outputs depend on one of the `operations`.

    The seeds are fixed: those of Hypothesis change between its releases, and so would the paths that a few reach.
    """
    first, missing = Random().randrange(2**32) if _FUZZ else 0, count * max(1, _FUZZ)
    for seed in range(first, first + _MOST_TRIES_FOR_EACH * missing):
        made = write(Random(seed))
        if any(step.operation in operations for step in live_steps(program_of(made))):
            print(f"{write.__name__}(Random({seed}))")  # after a failure, pytest shows the seeds so far
            yield made
            if not (missing := missing - 1):
                return
    raise AssertionError(f"{write.__name__} hardly ever writes {operations}")


def live_steps(program: GeneratedProgram) -> list[Step]:
    """The steps of the body that an output depends on."""
    first, live, steps = len(program.leaves) + len(program.prelude), set(program.outputs), []
    for index, step in reversed(list(enumerate(program.body, first))):
        if index in live:
            live.update(step.operands)
            steps.append(step)
    return steps


def _hitting(compiled: Any) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        with sj.testing.assert_compiled(compiled):
            return compiled(*arguments)

    return call


def staged(program: GeneratedProgram, by_outputs: bool = False, **options: Any) -> Callable[[], list[sj.Tensor]]:
    """Differentiates the compiled function from outside. It is traced on other data, so nothing can be frozen in."""
    compiled = sj.compile(program.function, **options)
    compiled(*program.arguments(program.tensors(draw=1)))
    return lambda: derivatives(program, _hitting(compiled), program.tensors(), by_outputs)


def whole(program: GeneratedProgram, by_outputs: bool = False, **options: Any) -> Callable[[], list[sj.Tensor]]:
    """Compiles the function together with its derivatives."""
    compiled = sj.compile(lambda *leaves: derivatives(program, program.function, leaves, by_outputs), **options)
    compiled(*program.tensors(draw=1))
    return lambda: _hitting(compiled)(*program.tensors())


def eager(program: GeneratedProgram, by_outputs: bool = False) -> list[sj.Tensor]:
    return derivatives(program, program.function, program.tensors(), by_outputs)

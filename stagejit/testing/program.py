"""Programs as data, which run on ndarrays, on tensors and on JAX's arrays alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from stagejit.eager.tensor import Tensor, tensor
from stagejit.testing.gradients import repeated_gradients
from stagejit.testing.operations import NUMPY, OPERATIONS, Library


class Leaf(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    requires_grad: bool
    scale: float = 1.0


class Step(NamedTuple):
    operation: str
    operands: tuple[int, ...]
    options: dict[str, Any]


class Backward(NamedTuple):
    """One backward pass. Its loss is made of `terms`, which index the outputs and gradients so far, cyclically."""

    terms: tuple[int, ...]
    form: str  # the kind of loss: a "curved" one gives cotangents that require grad, and a "sum" gives broadcast ones
    by: tuple[int, ...]  # the positions of the leaves to differentiate by


@dataclass(frozen=True)
class GeneratedProgram:
    """A random program for property tests.

    Values are numbered in order: the leaves, then each step of `prelude`, then each step of `body`.

    The prelude runs outside the compiled function, and so gives it aliased, strided and non-leaf arguments.
    """

    leaves: tuple[Leaf, ...]
    prelude: tuple[Step, ...]
    body: tuple[Step, ...]
    outputs: tuple[int, ...]
    backwards: tuple[Backward, ...]
    seed: int

    @property
    def is_single(self) -> bool:
        """Whether anything in it is rounded to float32."""
        dtypes = [x.dtype for x in self.leaves] + [x.options.get("dtype") for x in (*self.prelude, *self.body)]
        return "float32" in dtypes

    def arrays(self, draw: int = 0) -> list[np.ndarray]:
        rng = np.random.default_rng([self.seed, draw])
        return [np.asarray(rng.uniform(-1.5, 1.5, x.shape) * x.scale, x.dtype) for x in self.leaves]

    def tensors(self, draw: int = 0) -> list[Tensor]:
        return [tensor(array, requires_grad=x.requires_grad) for array, x in zip(self.arrays(draw), self.leaves)]

    def arguments(self, leaves: Sequence[Any], lib: Library = NUMPY) -> list[Any]:
        return _run(self.prelude, leaves, lib)

    def function(self, *arguments: Any, lib: Library = NUMPY) -> list[Any]:
        values = _run(self.body, arguments, lib)
        return [values[index] for index in self.outputs]


def apply(step: Step, values: Sequence[Any], lib: Library) -> Any:
    operands = [values[index] for index in step.operands]
    return operands[0] if step.operation == "alias" else OPERATIONS[step.operation](lib, *operands, **step.options)


def _run(steps: Sequence[Step], given: Sequence[Any], lib: Library) -> list[Any]:
    values = list(given)
    for step in steps:
        values.append(apply(step, values, lib))
    return values


def loss(backward: Backward, found: Sequence[Any], lib: Library = NUMPY) -> Any:
    """The scalar that one pass differentiates. Every element has its own weight, so that a misplaced one shows."""
    total: Any = 0
    for position, index in enumerate(backward.terms):
        term = found[index % len(found)]
        weights = np.cos(1 + position + 2.4 * np.arange(term.size)).reshape(term.shape).astype(term.dtype)
        if backward.form == "curved":
            term = lib.xp.sqrt(term * term + 1) + term
        total = total + (term if backward.form == "sum" else weights * term).sum()
    return total


def derivatives(
    program: GeneratedProgram,
    function: Callable[..., Any],
    leaves: Sequence[Tensor],
    by_outputs: bool = False,
    create_graph: bool = False,
) -> list[Tensor]:
    """The outputs, and then the gradients of each order, by the tape."""
    outputs, backwards = list(function(*program.arguments(leaves))), program.backwards

    def targets(done: int) -> list[Tensor]:
        return [leaves[index] for index in backwards[done].by] + (outputs if by_outputs else [])

    def next_loss(found: list[list[Tensor]]) -> Any:
        return loss(backwards[len(found) - 1], list(chain(*found)))

    gradients = repeated_gradients(outputs, targets, len(backwards), next_loss, create_graph=create_graph)
    return list(chain(outputs, *gradients))


def assert_agree(program: GeneratedProgram, actual: Sequence[Any], expected: Sequence[Any]) -> None:
    """Compares two runs of the program.

    Rounding errors grow with the terms that were summed, so the tolerance is relative to the largest value so far.
    """
    assert len(actual) == len(expected)
    tolerance, scale = 2e-4 if program.is_single else 1e-10, 1.0
    for position, pair in enumerate(zip(actual, expected)):
        got, wanted = (np.asarray(NUMPY.detach(x)) for x in pair)
        scale = max(scale, float(np.abs(wanted).max(initial=0)))
        np.testing.assert_allclose(
            got, wanted, rtol=0, atol=tolerance * scale, equal_nan=False, strict=True, err_msg=f"value {position}"
        )

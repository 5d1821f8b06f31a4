"""`sj.grad`."""

from collections.abc import Iterable
from typing import Any

from stagejit.eager.complex_tensor import ComplexTensor, joined, real_tensors, seeded_parts
from stagejit.eager.handle import read
from stagejit.eager.inner_gradients import backward_pass
from stagejit.eager.placement import placed_like
from stagejit.eager.tape import edge_of
from stagejit.eager.tensor import Tensor, seed, wrap
from stagejit.errors import GradientError


def _tensors(given: Tensor | Iterable[Tensor], role: str) -> list[Tensor]:
    if isinstance(given, Tensor):
        return [given]
    tensors: list[Any] = [*given] if hasattr(given, "__iter__") else [given]
    if not tensors:
        raise ValueError(f"grad needs at least one tensor among its {role}")
    for each in tensors:
        if not isinstance(each, Tensor):
            raise TypeError(f"the {role} of grad must be tensors, not {type(each).__name__}")
    return tensors


def _not_tracked(position: int) -> GradientError:
    return GradientError(f"input {position} of grad does not require grad")


def _unused(position: int) -> GradientError:
    return GradientError(
        f"input {position} of grad appears to not have been used in the graph. "
        "Set allow_unused=True if this is the desired behavior."
    )


def grad(
    outputs: Tensor | Iterable[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Any = None,
    *,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool = False,
) -> tuple[Any, ...]:
    """The gradient of the sum of `outputs`, each weighted by its `grad_outputs`, by each of `inputs`.

    With `create_graph`, the gradients can be differentiated in turn. With `allow_unused`, an input that
    the outputs don't depend on gets None.
    """
    outputs = _tensors(outputs, "outputs")
    if grad_outputs is None:
        grad_outputs = [None] * len(outputs)
    elif not isinstance(grad_outputs, list | tuple):
        grad_outputs = [grad_outputs]
    if len(grad_outputs) != len(outputs):
        raise GradientError(f"got {len(grad_outputs)} grad_outputs for {len(outputs)} outputs")
    inputs = _tensors(inputs, "inputs")
    if ComplexTensor in map(type, outputs + inputs):
        options = {"retain_graph": retain_graph, "create_graph": create_graph}
        return _complex_grad(outputs, inputs, grad_outputs, allow_unused, options)
    targets = list(map(read, inputs))
    if None in (edges := [*map(edge_of, targets)]):
        raise _not_tracked(edges.index(None))
    retain = create_graph if retain_graph is None else retain_graph
    cotangents = list(map(seed, outputs, grad_outputs))
    found = backward_pass(list(map(read, outputs)), cotangents, targets, create_graph, retain)
    gradients: list[Tensor | None] = []
    for target in targets:
        if (gradient := found.get(target[1])) is not None:  # type: ignore[arg-type]
            gradients.append(wrap(placed_like(gradient, target)))
        elif allow_unused:
            gradients.append(None)
        else:
            raise _unused(len(gradients))
    return tuple(gradients)


def _complex_grad(
    outputs: list[Tensor], inputs: list[Tensor], cotangents: Any, allow_unused: bool, options: dict[str, Any]
) -> tuple[Any, ...]:
    """The gradient by `a + 1j * b` is that by `a` plus `1j` times that by `b`, which is PyTorch's convention."""
    ends, seeds = zip(*[pair for each in zip(outputs, cotangents) for pair in seeded_parts(*each)])
    for position, x in enumerate(inputs):
        if not all(read(part).edge for part in real_tensors(x)):
            raise _not_tracked(position)
    found = iter(grad(ends, [part for x in inputs for part in real_tensors(x)], seeds, allow_unused=True, **options))
    gradients: list[Tensor | None] = []
    for position, x in enumerate(inputs):
        parts = [next(found) for _ in real_tensors(x)]
        if any(part is not None for part in parts):
            gradients.append(joined(*[0.0 if each is None else each for each in parts]) if parts[1:] else parts[0])
        elif allow_unused:
            gradients.append(None)
        else:
            raise _unused(position)
    return tuple(gradients)

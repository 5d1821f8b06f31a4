"""Differentiating several times over, as every check of a higher derivative does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stagejit.eager.context import enable_grad
from stagejit.eager.grad import grad
from stagejit.eager.tensor import Tensor


def repeated_gradients(
    outputs: Sequence[Any],
    targets: Sequence[Tensor] | Callable[[int], Sequence[Tensor]],
    order: int,
    loss: Callable[[list[list[Any]]], Any],
    *,
    create_graph: bool = True,
    retain_graph: bool | None = None,
    materialize_grads: bool = True,
) -> list[list[Any]]:
    """Runs `order` backward passes, each through the ones before it. Gives a list of gradients for each pass.

    targets: what to differentiate by, or a function that gives it for each pass, counted from 0.
    loss: makes the scalar that the next pass differentiates. It is given the outputs, followed by each list so far.
    create_graph, retain_graph: apply to the last pass. The earlier ones are always recorded.
    materialize_grads: whether a target that the loss doesn't depend on gets zeros, rather than None.
    """
    found = [list(outputs)]
    for done in range(order):
        chosen = targets(done) if callable(targets) else targets
        live = [at for at, x in enumerate(chosen) if x.requires_grad]
        with enable_grad():
            total = loss(found)
        gradients: list[Any] = [None] * len(chosen)
        if live and isinstance(total, Tensor) and total.requires_grad:
            records, retains = (create_graph, retain_graph) if done == order - 1 else (True, True)
            inputs = [chosen[at] for at in live]
            for at, x in zip(live, grad(total, inputs, retain_graph=retains, create_graph=records, allow_unused=True)):
                gradients[at] = x
        if materialize_grads:
            gradients = [np.zeros_like(x) if g is None else g for x, g in zip(chosen, gradients)]
        found.append(gradients)
    return found[1:]

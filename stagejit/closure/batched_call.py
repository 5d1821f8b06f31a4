"""A compiled function that is called under `vmap`. It is traced for one example, and its stages are batched."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stagejit.closure.effects import SIZE_GUARDS, unaccepted_effect
from stagejit.closure.node import run_on_tape
from stagejit.closure.replay import Fallback, Match, Replay
from stagejit.eager.batcher import first_example
from stagejit.eager.context import tracing
from stagejit.eager.handle import local, read, share, steps_copy
from stagejit.eager.tape import Var, new_var
from stagejit.eager.tensor import Tensor, wrap
from stagejit.errors import TracingError
from stagejit.ir.sizes import substitute
from stagejit.trace import GRADIENT_LEAVES_TRACE
from stagejit.tracing.records import Computed, Result, Traced
from stagejit.trees import flatten, unflatten

# Gives the trace for a call, what it would run on, and whether that was a hit.
Finder = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Replay, Match, bool] | Fallback]


def _obstacle(traced: Traced) -> str | None:
    """What only the function's own Python can do for each example."""
    if any(isinstance(leaf, Computed) for leaf in traced.leaves):
        return "returns a number that it computed"
    return unaccepted_effect(traced, (*SIZE_GUARDS, "views", "gradients", "runs_backward"))


def call_batched(find: Finder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """Gives the result or a `Fallback`, and whether it was a hit."""
    leaves, tree = flatten((args, kwargs))
    inner = {x: read(x) for x in leaves if isinstance(x, Tensor) and x._tracer is not None}
    with tracing(None):
        examples = {x: wrap(new_var((first_example(data), edge))) for x, (data, edge) in inner.items()}
        try:
            found = find(*unflatten(tree, (examples.get(x, x) if isinstance(x, Tensor) else x for x in leaves)))
        except TracingError as error:  # as when it captures a mapped tensor
            found = Fallback(f"it can't be traced apart from the vmap around it: {error}")
    if isinstance(found, Fallback):
        return found, False
    (replay, match, is_hit), traced = found, found[0].traced
    if reason := _obstacle(traced) or (replay.state and replay.state.flags and "sets a flag"):
        return Fallback(f"under vmap, it {reason}"), False
    arrays = [x for x in leaves if isinstance(x, Tensor | np.ndarray)]
    operands = [local(x) if isinstance(x, Tensor) else Tensor(x) for x in [*arrays, *match.captured]]
    if any(gradient.leaves_trace([read(x).edge for x in operands]) for gradient in traced.gradients):
        return Fallback(GRADIENT_LEAVES_TRACE), False
    inputs = [
        Var(data, None) if each.operand is None else read(operands[each.operand])
        for each, data in zip(traced.inputs, match.inputs)
    ]
    made = run_on_tape(replay.compiled, [x.data for x in inputs], [x.edge for x in inputs], match.sizes)
    outputs = list(map(wrap, made))

    def tensor(result: Any) -> Any:
        return (operands if result.is_operand else outputs)[result.position] if isinstance(result, Result) else result

    for view, source, steps, detached in substitute(traced.views, match.sizes):
        if not steps_copy(tensor(source), steps):
            share(tensor(view), tensor(source), steps, detached)
    return unflatten(traced.tree, map(tensor, traced.leaves)), is_hit

"""Runs a Python function on traced values, and records it as a graph."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from stagejit.eager.context import tracing
from stagejit.eager.dynamic import Argument, Dynamic, NeedsFixedError
from stagejit.eager.tensor import UNREAD, Tensor
from stagejit.errors import GradientError, TracingError
from stagejit.ir.primitive import Family
from stagejit.ir.sizes import symbols_in
from stagejit.tracing.outputs import Outputs
from stagejit.tracing.records import Computed, NeedsEagerError, Place, Traced
from stagejit.tracing.tracer import Tracer
from stagejit.trees import flatten, unflatten

GRADIENT_LEAVES_TRACE = "an inner backward pass goes on through the history of an input"
_ARRAYS = (Tensor, np.ndarray)


class MustNotVaryError(Exception):
    """The function can be traced only with these places fixed."""

    def __init__(self, places: Collection[Place]) -> None:
        self.places = places


def trace_function(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], varying: Collection[Place] = ()
) -> Traced:
    """The graph serves any size or number at the `varying` places."""
    tracer = Tracer()
    leaves, tree = flatten((args, kwargs))
    with tracing(tracer):
        leaves = [
            _stand_in(tracer, leaf, at, [x.axis for x in varying if x.leaf == at]) for at, leaf in enumerate(leaves)
        ]
        shapes = {at: leaf._var.shape for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        try:
            return _record(tracer, fn, leaves, unflatten(tree, iter(leaves)))
        except NeedsFixedError as error:
            sizes = [x for x in varying if x.axis is not None and symbols_in(shapes[x.leaf][x.axis]) & error.symbols]
            raise MustNotVaryError([*sizes, *(Place(leaf, None) for leaf in error.arguments)] or varying) from None
        finally:
            for generator, state in tracer.generators.items():
                generator.set_state(state)  # the replay makes the same draws, for real


def _stand_in(tracer: Tracer, leaf: Any, position: int, varying_axes: list[int | None]) -> Any:
    if isinstance(leaf, _ARRAYS):
        return tracer.add_operand(leaf, varying_axes)
    return Dynamic(leaf, Argument(position)) if varying_axes else leaf


def _array_identities(leaves: list[Any]) -> list[int]:
    return [id(leaf) for leaf in leaves if isinstance(leaf, _ARRAYS)]


def _record(tracer: Tracer, fn: Callable[..., Any], leaves: list[Any], call: Any) -> Traced:
    arguments = len(tracer.operands)
    try:
        returned = fn(*call[0], **call[1])
    except GradientError as error:
        if tracer.leaves_trace:
            raise NeedsEagerError(GRADIENT_LEAVES_TRACE) from error
        raise
    if _array_identities(flatten(call)[0]) != _array_identities(leaves):
        raise TracingError(
            "a compiled function can't add or replace arrays in a list or dict that it was passed. "
            "Return the new ones, or update the old ones in place."
        )
    if tracer.observed and any(node.family is Family.OPAQUE for node in tracer.builder.nodes):
        raise NeedsEagerError("it branches on data and calls an opaque Function, which a failed guard would run twice")
    results, tree = flatten(returned)
    outputs = Outputs(tracer)
    results = [
        Tensor(x) if isinstance(x, np.ndarray) else Computed(x.formula) if type(x) is Dynamic else x for x in results
    ]
    results = [outputs.result(x) if isinstance(x, Tensor) else x for x in results]
    grads_written = outputs.grads_written()
    views, updates, checks = outputs.views(), outputs.updates(), outputs.checks()
    grads = [(at, x.initial_grad) for at, x in enumerate(tracer.operands) if x.initial_grad is not UNREAD]
    return Traced(
        graph=tracer.builder.finish(outputs.values),
        inputs=tuple(tracer.inputs),
        captured=tuple(x.outer for x in tracer.operands[arguments:]),
        tree=tree,
        leaves=tuple(results),
        shapes=tuple(x.initial.shape for x in tracer.operands),
        numbers=frozenset(at for at, leaf in enumerate(leaves) if type(leaf) is Dynamic),
        assumptions=tuple(tracer.assumptions),
        checks=tuple(checks),
        generators=tuple(tracer.generators),
        updates=tuple(updates),
        views=tuple(views),
        started=tuple(tracer.started),
        grads_read=tuple((at, tracer.positions.get(grad)) for at, grad in grads),
        grads_written=tuple(grads_written),
        gradients=tuple(tracer.gradients),
        runs_backward=tracer.runs_backward,
    )

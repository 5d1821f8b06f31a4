"""Runs a Python function on traced values, and records it as a graph."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from stagejit.eager.context import tracing
from stagejit.eager.conversions import with_plain_refusals
from stagejit.eager.dynamic import Argument, Dynamic, NeedsFixedError
from stagejit.eager.opaque import opaque
from stagejit.eager.tensor import UNREAD, Tensor
from stagejit.errors import GradientError
from stagejit.ir.sizes import symbols_in
from stagejit.tracing.outputs import Outputs
from stagejit.tracing.records import Computed, NeedsEagerError, Place, Result, Traced
from stagejit.tracing.tracer import Progress, Tracer
from stagejit.trees import Tree, flatten, is_changed, unflatten

GRADIENT_LEAVES_TRACE = "an inner backward pass goes on through the history of an input"
_ARRAYS = (Tensor, np.ndarray)


class MustNotVaryError(Exception):
    """The function can be traced only with these places fixed."""

    def __init__(self, places: Collection[Place]) -> None:
        self.places = places


def trace_function(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    varying: Collection[Place] = (),
    keys: Collection[Tensor] = (),
    report: Progress | None = None,
) -> Traced:
    """The graph serves any size or number at the `varying` places. `keys` are tensors whose identity matters."""
    tracer = Tracer(report)
    leaves, tree = flatten((args, kwargs))
    with tracing(tracer):
        leaves = [
            _stand_in(tracer, leaf, at, [x.axis for x in varying if x.leaf == at], keys)
            for at, leaf in enumerate(leaves)
        ]
        shapes = {at: leaf._var.shape for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        try:
            traced = _record(tracer, fn, leaves, tree)
            if varying and _may_keep_numbers(traced):
                raise MustNotVaryError(varying)
            return traced
        except NeedsFixedError as error:
            sizes = [x for x in varying if x.axis is not None and symbols_in(shapes[x.leaf][x.axis]) & error.symbols]
            raise MustNotVaryError([*sizes, *(Place(leaf, None) for leaf in error.arguments)] or varying) from None
        finally:
            with tracing(None):
                for generator, state in tracer.generators.items():
                    generator.set_state(state)  # the replay makes the same draws, for real


def _stand_in(
    tracer: Tracer, leaf: Any, position: int, varying_axes: list[int | None], keys: Collection[Tensor]
) -> Any:
    if isinstance(leaf, Tensor) and leaf in keys:
        return tracer.add_keyed_operand(leaf)
    if isinstance(leaf, _ARRAYS):
        return tracer.add_operand(leaf, varying_axes)
    return Dynamic(leaf, Argument(position)) if varying_axes else leaf


def _may_keep_numbers(traced: Traced) -> bool:
    """A `Function`'s closure or a returned object may hold a changing number, which a hit wouldn't renew."""
    passed_through = [x for x in traced.leaves if not isinstance(x, Result | Computed | str | int | float | None)]
    return bool(passed_through) or any(node.primitive is opaque for node in traced.graph.nodes)


def _record(tracer: Tracer, fn: Callable[..., Any], leaves: list[Any], tree: Tree | None) -> Traced:
    call = unflatten(tree, iter(leaves))
    arguments = len(tracer.operands)
    try:
        returned = with_plain_refusals(fn, *call)
    except GradientError as error:
        if tracer.leaves_trace:
            raise NeedsEagerError(GRADIENT_LEAVES_TRACE) from error
        raise
    if is_changed(call, leaves, tree):
        raise NeedsEagerError("it changes a list or a dict that it was passed")
    if tracer.observed and any(node.primitive is opaque for node in tracer.builder.nodes):
        raise NeedsEagerError("it branches on data and calls an opaque Function, which a failed guard would run twice")
    results, result_tree = flatten(returned)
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
        tree=result_tree,
        leaves=tuple(results),
        shapes=tuple(x.initial.shape for x in tracer.operands),
        numbers=frozenset(at for at, leaf in enumerate(leaves) if type(leaf) is Dynamic),
        assumptions=tuple(tracer.assumptions),
        computed=tuple(tracer.formulas),
        reshaped=tuple(outputs.reshaped(updates)),
        checks=tuple(checks),
        generators=tuple(tracer.generators),
        updates=tuple(updates),
        views=tuple(views),
        started=tuple(tracer.started),
        new_leaves=tuple(outputs.new_leaves()),
        grads_read=tuple((at, tracer.positions.get(grad)) for at, grad in grads),
        grads_written=tuple(grads_written),
        gradients=tuple(tracer.gradients),
        runs_backward=tracer.runs_backward,
    )

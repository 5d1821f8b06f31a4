"""Runs a Python function on traced values, and records it as a graph."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from stagejit.eager.conversions import with_plain_refusals
from stagejit.eager.dynamic import Argument, Dynamic, NeedsFixedError
from stagejit.eager.interception import intercepting
from stagejit.eager.tensor import Tensor
from stagejit.errors import GradientError
from stagejit.ir.graph import Node
from stagejit.ir.sizes import symbols_in
from stagejit.ops.draws import draw
from stagejit.stages.modes.choice import choose_modes
from stagejit.tracing.effects import GRADIENT_LEAVES_TRACE
from stagejit.tracing.outputs import Outputs
from stagejit.tracing.records import Computed, NeedsEagerError, Place, Result, Traced
from stagejit.tracing.shared_calls import with_feeding_calls_inlined
from stagejit.tracing.tracer import Progress, Tracer
from stagejit.trees import Tree, flatten, flatten_opening, is_changed, unflatten

_ARRAYS = (Tensor, np.ndarray)


class MustNotVaryError(Exception):
    """The function needs these sizes or numbers as plain Python numbers, so they can't be symbolic."""

    def __init__(self, places: Collection[Place]) -> None:
        self.places = places


def trace_function(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    varying: Collection[Place] = (),
    keys: Collection[Tensor] = (),
    report: Progress | None = None,
    optimize: bool = True,
    may_defer: bool = False,
) -> Traced:
    """Traces one call of `fn`. It changes no tensor and no random generator; replaying the trace does that.

    varying: the sizes and numbers that become symbolic, so that the graph serves any value of them.
    keys: tensor arguments that the function must see as themselves, because they are keys of a dict or a set.
    report: is shown the growing graph now and then.
    optimize: False leaves each inner gradient as the reverse pass that it was written as.
    may_defer: derivatives of high order skip the tape, and repeated calls share a graph. If that raises
        `CannotDeferError`, trace again without it.
    """
    tracer = Tracer(report, may_defer=may_defer and optimize, optimize=optimize)
    leaves, tree = flatten((args, kwargs))
    with intercepting(tracer):
        leaves = [
            _stand_in(tracer, leaf, at, [x.axis for x in varying if x.leaf == at], keys)
            for at, leaf in enumerate(leaves)
        ]
        shapes = {at: leaf._var.shape for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        try:
            traced = _record(tracer, fn, leaves, tree)
            if varying and _may_keep_numbers(traced):
                raise MustNotVaryError(varying)
        except NeedsFixedError as error:
            sizes = [x for x in varying if x.axis is not None and symbols_in(shapes[x.leaf][x.axis]) & error.symbols]
            raise MustNotVaryError([*sizes, *(Place(leaf, None) for leaf in error.arguments)] or varying) from None
        finally:
            with intercepting(None):
                for generator, state in tracer.generators.items():
                    generator.set_state(state)  # so that the first replay makes the same draws again
    sources = [value for value, each in zip(traced.graph.inputs, traced.inputs) if each.requires_grad]
    with intercepting(None):
        graph = with_feeding_calls_inlined(traced.graph, tracer.feeding_results.values())
        graph, modes = choose_modes(graph, sources, optimize)
    return replace(traced, graph=graph, modes=(*dict.fromkeys(tracer.notes), *modes))


def _stand_in(
    tracer: Tracer, leaf: Any, position: int, varying_axes: list[int | None], keys: Collection[Tensor]
) -> Any:
    """What the function is given in place of one leaf of its arguments."""
    if isinstance(leaf, Tensor) and leaf in keys:
        return tracer.add_keyed_operand(leaf)
    if isinstance(leaf, _ARRAYS):
        return tracer.add_operand(leaf, varying_axes)
    return Dynamic(leaf, Argument(position)) if varying_axes else leaf


def _calls_python(nodes: Iterable[Node]) -> bool:
    """Whether the user's Python would run in a replay. A draw has no side effect, and holds only plain numbers."""
    return any(node.primitive.runs_in_python and node.primitive is not draw for node in nodes)


def _may_keep_numbers(traced: Traced) -> bool:
    """Whether an opaque `Function` or a returned object could hold a run-time number, which a hit can't update."""
    passed_through = [
        x for x in traced.leaves if not isinstance(x, Result | Computed | str | int | float | complex | None)
    ]
    return bool(passed_through) or _calls_python(traced.graph.nodes)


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
    if tracer.observed and _calls_python(tracer.builder.nodes):
        raise NeedsEagerError("it branches on data and calls an opaque Function, which a failed guard would run twice")

    def is_traced(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf._interceptor is tracer

    # A dataclass that holds no traced tensor is returned as the object that it is.
    results, result_tree = flatten_opening(returned, is_traced, call)
    if any(isinstance(x, np.ndarray) and x.dtype.kind == "c" for x in results):  # as tensors, they nest
        returned = unflatten(result_tree, (Tensor(x) if isinstance(x, np.ndarray) else x for x in results))
        results, result_tree = flatten_opening(returned, is_traced, call)
    outputs = Outputs(tracer)
    results = [
        Tensor(x) if isinstance(x, np.ndarray) else Computed(x.formula) if type(x) is Dynamic else x for x in results
    ]
    results = [outputs.result(x) if isinstance(x, Tensor) else x for x in results]
    effects = outputs.effects()
    return Traced(
        graph=tracer.builder.finish(outputs.values),
        inputs=tuple(tracer.inputs),
        captured=tuple(x.outer for x in tracer.operands[arguments:]),
        shapes=tuple(x.initial.shape for x in tracer.operands),
        numbers=frozenset(at for at, leaf in enumerate(leaves) if type(leaf) is Dynamic),
        tree=result_tree,
        leaves=tuple(results),
        effects=tuple(effects),
    )

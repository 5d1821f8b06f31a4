"""`sj.trace`: one trace of a function, which never runs that function again."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stagejit.backends.counters import TOTALS
from stagejit.closure.compile import checked_options
from stagejit.closure.effects import SIZE_GUARDS, unaccepted_effect
from stagejit.closure.guards import Miss
from stagejit.closure.listing import stage_listing
from stagejit.closure.replay import Fallback, Replay
from stagejit.closure.signature import ArrayKind, Signature
from stagejit.eager.context import GRAD_ENABLED, TRACER
from stagejit.eager.tensor import Tensor
from stagejit.errors import TracingError
from stagejit.ir.graph import Graph, GraphBuilder
from stagejit.ir.primitive import Family
from stagejit.ops.arithmetic import stop_gradient
from stagejit.stages.stage import Options
from stagejit.trace import trace_function
from stagejit.tracing.records import NeedsEagerError, Traced


def _types_only(signature: Signature) -> Signature:
    leaves = [ArrayKind(True, x.type, False) if isinstance(x, ArrayKind) else x for x in signature.leaves]
    return signature._replace(leaves=tuple(leaves), grad_enabled=True)


def is_adaptable(traced: Traced, was_grad_enabled: bool) -> bool:
    """Whether the graph holds in the current grad mode, for another choice of what requires grad."""
    has_callback = any(node.family is Family.OPAQUE for node in traced.graph.nodes)
    accepted = *SIZE_GUARDS, "checks", "generators", "views", "new_leaves", "grads_written"
    rigid = has_callback or unaccepted_effect(traced, accepted)
    return not rigid and (was_grad_enabled or not GRAD_ENABLED.get())


def without_gradients(traced: Traced) -> Traced:
    builder = GraphBuilder(inputs=traced.graph.inputs)
    builder.nodes += traced.graph.nodes
    graph = builder.finish([builder(stop_gradient, output) for output in traced.graph.outputs])
    return replace(traced, graph=graph, updates=tuple(x._replace(recorded=False) for x in traced.updates))


class Trace:
    """A traced graph. Call it with arguments of the dtypes and shapes that it was traced with."""

    def __init__(self, traced: Traced, args: tuple[Any, ...], options: Options) -> None:
        self._traced, self._options = traced, options
        self._replays = [Replay(traced, args, {}, options)]

    @property
    def graph(self) -> Graph:
        """The forward graph, exactly as it was traced."""
        return self._traced.graph

    def __call__(self, *args: Any) -> Any:
        if TRACER.get() is not None:
            raise TracingError(
                "a trace can't be called inside a compiled function or under vmap; call its function instead"
            )
        for replay in self._replays:
            if not isinstance(result := replay.run(args, {}, False), Miss):
                break
        else:
            if not isinstance(result := (adapted := self._adapted(args)).run(args, {}, False), Miss):
                self._replays.append(adapted)
        if isinstance(result, Fallback | Miss):
            raise TracingError(f"a trace can't serve this call: {result.reason}")
        return result

    def _adapted(self, args: tuple[Any, ...]) -> Replay:
        """The same graph, for another choice of what requires grad."""
        traced, original, signature = self._traced, self._replays[0].signature, Signature.of(args, {})
        if difference := _types_only(signature).difference_from(_types_only(original)):
            raise ValueError(f"the arguments differ from those that were traced: {difference}")
        if not is_adaptable(traced, original.grad_enabled):
            reason = signature.difference_from(original) or self._replays[0].run(args, {}, True).reason
            raise ValueError(f"this trace holds only for the gradients that it was traced with: {reason}")
        return Replay(traced if GRAD_ENABLED.get() else without_gradients(traced), args, {}, self._options)

    def __repr__(self) -> str:
        return str(stage_listing(self._replays[0], lowered=False))


def trace(fn: Callable[..., Any], args: Sequence[Any], nderivs: int | None = 0) -> tuple[Trace, Any]:
    """Traces `fn(*args)`, and gives the trace and the result. Constants are snapshots, and aren't guarded."""
    args = (args,) if isinstance(args, Tensor | np.ndarray) else tuple(args)
    options = checked_options(nderivs)
    TOTALS.traces += 1
    try:
        made = Trace(trace_function(fn, args, {}), args, options)
    except NeedsEagerError as error:
        raise TracingError(f"this call can't be traced: {error}") from None
    return made, made(*args)

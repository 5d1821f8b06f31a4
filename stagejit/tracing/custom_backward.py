"""Traces the backward of a traceable `Function` into a graph, which a `custom_gradient` node then holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from stagejit.eager.function_call import FunctionCall
from stagejit.eager.function_node import FunctionNode
from stagejit.eager.handle import read
from stagejit.eager.tape import TapeNode, new_var, record
from stagejit.errors import TracingError
from stagejit.ir.graph import Graph, Node, Value
from stagejit.ops.arithmetic import copy, stop_gradient
from stagejit.ops.calls import backward_attributes, custom_gradient
from stagejit.stages.modes.nodes import CannotDeferError, gradient
from stagejit.stages.passes import inline_calls

if TYPE_CHECKING:
    from stagejit.tracing.recorder import Recorder

# A backward may apply its own `Function`, whose backward would then be traced without end. So a call that is nested
# more deeply than this is opaque.
_DEEPEST_NESTING = 4
# It is not kept on the tracer, since the recursion may pass through an opaque call that starts another trace.
_NESTING: ContextVar[int] = ContextVar("nested_backwards", default=0)


def may_inline_functions() -> bool:
    return _NESTING.get() < _DEEPEST_NESTING


def link_traced_backward(
    tracer: Recorder, call: FunctionCall, node: FunctionNode | None, datas: dict[int, Any]
) -> dict[int, Any]:
    """Adds a graph node that holds the traced backward, for later stages. A pass inside the trace uses `node`."""
    needed = tuple(edge is not None for edge in node.edges) if node else ()

    def backward(cotangents: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        if node is None:
            return []
        node.replace_outputs(dict(zip(datas, outputs)))
        # The cotangents get edges, since a later stage may differentiate by them.
        terms = {index: [new_var((x, (TapeNode(()), 0)))] for index, x in zip(datas, cotangents)}
        return [g and g.data for g, flag in zip(node.backward(record, terms, needed, ()), needed) if flag]

    inputs = [read(x).data for x, flag in zip(call.args, needed) if flag]
    linked = dict(zip(datas, _with_backward(tracer, call.function.__name__, list(datas.values()), inputs, backward)))
    if node:
        node.replace_outputs(linked)
    return linked


def _depends(nodes: Sequence[Node], sources: Sequence[Value]) -> set[Value]:
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.update(node.outputs)
    return found


def _with_backward(
    tracer: Recorder,
    name: str,
    results: Sequence[Any],
    inputs: Sequence[Any],
    backward: Callable[[Sequence[Value], Sequence[Value]], Sequence[Any]],
) -> Sequence[Value]:
    """`results`, with the gradients by `inputs` that `backward(cotangents, outputs)` gives.

    It is traced now, on stand-ins, while what it captures is still guarded. Its nodes are left as dead code.
    """
    operands = [*(tracer.value(tracer(stop_gradient, x)) for x in results), *map(tracer.value, inputs)]
    stand_ins = [tracer.builder(copy, x) for x in operands[: len(results)] * 2]
    start, effects = len(tracer.builder.nodes), tracer.changes_so_far()
    depth, inlined = _NESTING.get(), tracer.inlines_functions
    try:
        _NESTING.set(depth + 1)
        tracer.inlines_functions = may_inline_functions()
        returned = backward(stand_ins[: len(results)], stand_ins[len(results) :])
    finally:
        _NESTING.set(depth)
        tracer.inlines_functions = inlined
    gradients = [None if x is None else tracer.value(x) for x in returned]
    nodes = tracer.builder.nodes[start:]
    if not _depends(nodes, stand_ins[: len(results)]).isdisjoint(tracer.observed):
        raise TracingError(f"{name}.backward reads a cotangent's value; use np.where, or remove @sj.traceable")
    if tracer.changes_so_far() != effects:
        raise TracingError(f"{name}.backward updates a tensor or draws random numbers; remove @sj.traceable")
    # A file can't hold a `call` within a backward, and staging would inline it anyway.
    if any(node.primitive is gradient for node in nodes):
        raise CannotDeferError
    flat = inline_calls(Graph((), tuple(nodes), tuple(filter(None, gradients))))
    renamed = dict(zip(filter(None, gradients), flat.outputs))
    gradients = [x and renamed[x] for x in gradients]
    attrs, others = backward_attributes(name, flat.nodes, [*stand_ins, *operands], len(results), gradients)
    return tracer(custom_gradient, *operands, *others, **attrs)

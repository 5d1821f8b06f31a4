"""Traces the backward of a traceable `Function` into a graph, which a `custom_gradient` node then holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from stagejit.eager.handle import read
from stagejit.eager.tape import Var, record
from stagejit.errors import TracingError
from stagejit.ir.graph import Graph, GraphBuilder, Node, Value
from stagejit.ir.primitive import Apply
from stagejit.ir.types import Type
from stagejit.ops.arithmetic import copy, stop_gradient
from stagejit.ops.calls import OFF_THE_TAPE, backward_attributes, custom_gradient
from stagejit.stages.passes import inline_calls

# A backward may apply its own `Function`, whose backward would then be traced without end.
_DEEPEST_NESTING = 4
_NESTING: ContextVar[int] = ContextVar("nested_backwards", default=0)


def marked_incomplete(gradient: Var, sources: Sequence[Var], cause: str) -> Var:
    """`gradient`, which may depend on `sources` in a way that the tape lacks. To differentiate it by them warns."""
    given = [Value(Type(x.dtype, x.shape)) for x in [*[gradient] * 4, *sources]]
    attrs, _ = backward_attributes(cause + OFF_THE_TAPE, (), given, 1, given[:1])  # the cotangent passes unchanged
    return record(custom_gradient, gradient, gradient, *sources, **attrs)[0]


class GraphTracer(Apply, Protocol):
    """A tracer that builds a graph. `verify`'s builds none, and so runs every `Function` as Python."""

    builder: GraphBuilder
    operands: list[Any]
    observed: dict[Value, Any]
    generators: dict[Any, Any]

    def value(self, data: Value | np.ndarray) -> Value: ...


def may_trace_through() -> bool:
    return _NESTING.get() < _DEEPEST_NESTING


def _effects(tracer: GraphTracer) -> tuple[Any, ...]:
    written = [var for x in tracer.operands if (var := read(x.proxy)) is not x.initial]
    return [id(var.data) for var in written], [repr(generator.get_state()) for generator in tracer.generators]


def _depends(nodes: Sequence[Node], sources: Sequence[Value]) -> set[Value]:
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.update(node.outputs)
    return found


def with_backward(
    tracer: GraphTracer,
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
    start, effects = len(tracer.builder.nodes), _effects(tracer)
    depth = _NESTING.get()
    try:
        _NESTING.set(depth + 1)
        returned = backward(stand_ins[: len(results)], stand_ins[len(results) :])
    finally:
        _NESTING.set(depth)
    gradients = [None if x is None else tracer.value(x) for x in returned]
    nodes = tracer.builder.nodes[start:]
    if not _depends(nodes, stand_ins[: len(results)]).isdisjoint(tracer.observed):
        raise TracingError(f"{name}.backward reads a cotangent's value; use np.where, or remove @sj.traceable")
    if _effects(tracer) != effects:
        raise TracingError(f"{name}.backward updates a tensor or draws random numbers; remove @sj.traceable")
    # A file can't hold a `call` within a backward, and staging would inline it anyway.
    flat = inline_calls(Graph((), tuple(nodes), tuple(filter(None, gradients))))
    renamed = dict(zip(filter(None, gradients), flat.outputs))
    gradients = [x and renamed[x] for x in gradients]
    attrs, others = backward_attributes(name, flat.nodes, [*stand_ins, *operands], len(results), gradients)
    return tracer(custom_gradient, *operands, *others, **attrs)

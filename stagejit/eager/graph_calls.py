"""Applies a stored graph on the tape, which is how a loaded or traced function joins another trace."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from stagejit.devices import to_host
from stagejit.eager.interception import is_tracing, under_vmap
from stagejit.eager.tape import Var, owned, record
from stagejit.ir.graph import Graph, Value
from stagejit.ir.interpreter import apply_graph
from stagejit.ir.primitive import Family, Primitive
from stagejit.stages.calls import call
from stagejit.stages.loops.counted_call import capacity_for, counted_call, with_capacity
from stagejit.stages.loops.form import Scan
from stagejit.stages.loops.primitive import scan
from stagejit.stages.loops.running import run_scan


def call_on_tape(graph: Graph, inputs: Sequence[Var]) -> list[Var]:
    """The outputs of `graph`, computed by whatever trace, `vmap` or sandbox is running.

    A trace takes the whole graph as one `call` node, unless something must see inside it. A backward pass must, to
    carry masks and to give the gradient of one result by another. So must the checks for a `Function`'s nodes.
    """
    is_traced = any(isinstance(x.data, Value) for x in inputs)
    holds_calls = any(node.family is Family.CALL for node in graph.nodes)
    if is_traced and not holds_calls and not any(x.edge for x in inputs):
        return list(record(call, *inputs, body=graph))
    return list(map(owned, apply_graph(record if is_tracing() or under_vmap() else _unrolling, graph, inputs)))


def _unrolling(primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
    """Like `record`, but runs each loop as eager code would, so that `verify` doesn't rely on the rules of loops."""
    if primitive not in (scan, counted_call):
        return record(primitive, *operands, **attrs)

    def as_array(value: Any) -> Any:
        return to_host(owned(value).data)

    if primitive is counted_call:
        return apply_graph(_unrolling, with_capacity(attrs["body"], capacity_for(as_array(operands[0]))), operands[1:])
    return run_scan(Scan(**attrs), operands, partial(apply_graph, _unrolling, attrs["body"]), record, as_array)

"""Applies a stored graph on the tape, which is how a loaded or traced function joins another trace."""

from collections.abc import Sequence

from stagejit.eager.tape import Var, owned, record
from stagejit.ir.graph import Graph, Value
from stagejit.ir.interpreter import apply_graph
from stagejit.ir.primitive import Family
from stagejit.stages.calls import call


def call_on_tape(graph: Graph, inputs: Sequence[Var]) -> list[Var]:
    """The outputs of `graph`, computed by whatever trace, `vmap` or sandbox is running.

    A trace takes the whole graph as one `call` node, unless something must see inside it. A backward pass must, to
    carry masks and to give the gradient of one result by another. So must the checks for a `Function`'s nodes.
    """
    is_traced = any(isinstance(x.data, Value) for x in inputs)
    holds_calls = any(node.family is Family.CALL for node in graph.nodes)
    if is_traced and not holds_calls and not any(x.edge for x in inputs):
        return list(record(call, *inputs, body=graph))
    return list(map(owned, apply_graph(record, graph, inputs)))

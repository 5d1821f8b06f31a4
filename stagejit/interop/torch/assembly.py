"""Turns Dynamo's graph into one that calls compiled segments, and PyTorch's operators between them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from stagejit.backends.registry import backend_for
from stagejit.interop.torch.capture import capture
from stagejit.interop.torch.fallback import reason_of, report
from stagejit.interop.torch.partition import partition, visible_refs
from stagejit.interop.torch.records import CapturedNode
from stagejit.interop.torch.segment import GraphContext, Segment
from stagejit.interop.torch.specialising import refusal
from stagejit.interop.torch.threads import share_threads
from stagejit.stages.stage import Options


def assembled(module: GraphModule, inputs: Sequence[Any], options: Options) -> GraphModule:
    share_threads()
    nodes, binders = capture(module, inputs)
    if any(each.device is not None and each.device.type == "cuda" for each in nodes):
        backend_for("cuda", options.backend)  # if CuPy can't run, this raises and says what to install
    for each in nodes:
        if each.reason is None and each.calls:
            each.reason = refusal(each, binders)
    parts = list(partition(nodes))
    # The user or one of PyTorch's operators can reach these storages. Any other is only read by later segments.
    exposed = {ref.storage for ref in visible_refs(nodes)}
    exposed |= {ref.storage for each in nodes if each.reason is not None for ref in each.results}
    context = GraphContext(module, {each.node: each for each in nodes}, binders, exposed, options)
    graph, renamed = Graph(), dict[Node, Node]()
    for part in parts:
        if isinstance(part, CapturedNode) or not _add_segment(graph, renamed, part, context):
            for each in [part] if isinstance(part, CapturedNode) else part:
                renamed[each.node] = graph.node_copy(each.node, renamed.__getitem__)
    for name, reason in dict.fromkeys((each.name, each.reason) for each in nodes if each.reason):
        report(name, reason)
    return GraphModule(module, graph)


def _add_segment(graph: Graph, renamed: dict[Node, Node], nodes: list[CapturedNode], context: GraphContext) -> bool:
    """Adds a call of the compiled nodes to `graph`. If compiling fails, it notes the reason on them instead."""
    try:
        segment = Segment(nodes, context)
        function = segment.function()
    except Exception as error:
        for each in nodes:
            each.reason = reason_of(error) if each.calls else ""
        return False
    call = graph.call_function(function, tuple(renamed[node] for node in segment.inputs))
    renamed |= {node: graph.call_function(operator.getitem, (call, at)) for at, node in enumerate(segment.outputs)}
    return True

"""Turns Dynamo's graph into one that calls compiled segments, and PyTorch's operators between them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from stagejit.backends.registry import check_backend
from stagejit.interop.torch.capture import capture
from stagejit.interop.torch.fallback import reason_of, report
from stagejit.interop.torch.functions import keep_functions_whole
from stagejit.interop.torch.partition import partition, visible_refs
from stagejit.interop.torch.prologue import trim_prologue
from stagejit.interop.torch.records import Captured
from stagejit.interop.torch.segment import Context, Segment
from stagejit.interop.torch.threads import share_threads
from stagejit.interop.torch.translation import refusal
from stagejit.stages.stage import Options

_OPTIONS = ("backend", "optimize")


def backend(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """What `torch.compile` calls for each graph. `options` may hold `sj.compile`'s `backend` and `optimize`."""
    if unknown := sorted(set(options or ()) - set(_OPTIONS)):
        raise ValueError(f"stagejit has no option {unknown[0]!r}; it has {' and '.join(map(repr, _OPTIONS))}")
    chosen = Options(**options or {})
    check_backend(chosen.backend)
    keep_functions_whole(module)
    share_threads()
    try:
        function = _assembled(module, inputs, chosen).forward
    except Exception as error:
        report("a whole graph", reason_of(error))
        return module.forward
    trim_prologue(module, function)
    return function


def _assembled(module: GraphModule, inputs: Sequence[Any], options: Options) -> GraphModule:
    nodes, binders = capture(module, inputs)
    for each in nodes:
        if each.reason is None and each.calls:
            each.reason = refusal(each, binders)
    parts = list(partition(nodes))
    # Memory that something besides a later segment's reading can reach.
    exposed = {ref.storage for ref in visible_refs(nodes)}
    exposed |= {ref.storage for each in nodes if each.reason is not None for ref in each.results}
    context = Context(module, {each.node: each for each in nodes}, binders, exposed, options)
    graph, renamed = Graph(), dict[Node, Node]()
    for part in parts:
        if isinstance(part, Captured) or not _add_segment(graph, renamed, part, context):
            for each in [part] if isinstance(part, Captured) else part:
                renamed[each.node] = graph.node_copy(each.node, renamed.__getitem__)
    for name, reason in dict.fromkeys((each.name, each.reason) for each in nodes if each.reason):
        report(name, reason)
    return GraphModule(module, graph)


def _add_segment(graph: Graph, renamed: dict[Node, Node], nodes: list[Captured], context: Context) -> bool:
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

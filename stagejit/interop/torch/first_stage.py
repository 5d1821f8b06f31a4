"""Makes stage 0 of a closure, such that it fails on a later write in place exactly where eager code does."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from stagejit.closure.compiled_stage import CompiledStage
from stagejit.interop.torch.capture import Ref
from stagejit.interop.torch.closure import HostedStage
from stagejit.interop.torch.translation import Translation
from stagejit.ir.graph import Constant, Graph, GraphBuilder, Value
from stagejit.ops.arithmetic import copy
from stagejit.stages.passes import remove_dead_code
from stagejit.stages.stage import Options, Stage
from stagejit.tracing.records import Input


def first_stage(
    translation: Translation,
    outputs: dict[Ref, Value],
    eagerly_saved: Collection[int],
    exposed: Collection[int],
    options: Options,
) -> tuple[HostedStage, list[Input]]:
    """The stage that computes `outputs`, and the inputs that it takes. The two collections hold storages."""
    graph = remove_dead_code(translation.builder.finish(list(outputs.values())))
    used = {*graph.outputs, *(operand for node in graph.nodes for operand in node.operands)}
    inputs = {value: source for value, source in zip(graph.inputs, translation.inputs) if value in used}
    graph = replace(graph, inputs=tuple(inputs))
    refs = [None if x.operand is None else translation.refs[x.operand] for x in inputs.values()] + list(outputs)
    shared = {slot for slot, ref in enumerate(refs) if ref and ref.storage in exposed}
    watched = {slot for slot, ref in enumerate(refs) if ref and slot in shared and ref.storage in eagerly_saved}
    # Each result is an array of its own.
    copied = {
        slot
        for slot, value in enumerate(graph.outputs, len(inputs))
        if value in inputs or isinstance(value, Constant) or graph.outputs.count(value) > 1
    }
    while True:
        stage = Stage(_with_copies(graph, copied), [x.requires_grad for x in inputs.values()], options)
        if not (unsafe := (shared - watched - copied).intersection(stage.saved)):
            break
        copied |= unsafe  # the user may write to these, since eager code doesn't keep them
    tensors = [x.operand is not None for x in inputs.values()]
    hosted = HostedStage(CompiledStage(stage), tensors, [not flag for flag in tensors], len(outputs), sorted(watched))
    return hosted, list(inputs.values())


def _with_copies(graph: Graph, slots: Collection[int]) -> Graph:
    """The graph reads a private copy of these inputs, which is one more result, and gives out one of these results."""
    builder = GraphBuilder(graph.stage, graph.inputs)
    renamed = {value: builder(copy, value) for slot, value in enumerate(graph.inputs) if slot in slots}
    private = list(renamed.values())
    for node in graph.nodes:
        builder.copy(node, renamed)
    results = [renamed.get(value, value) for value in graph.outputs]
    results = [builder(copy, x) if slot in slots else x for slot, x in enumerate(results, len(graph.inputs))]
    return builder.finish([*results, *private])

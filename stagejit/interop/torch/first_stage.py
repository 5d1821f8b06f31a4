"""Makes stage 0 of a closure, such that it fails on a later write in place exactly where eager code does."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch

from stagejit.closure.compiled_stage import CompiledStage
from stagejit.interop.torch.calling import crossing_for
from stagejit.interop.torch.closure import HostedStage
from stagejit.interop.torch.ports import Port
from stagejit.interop.torch.records import Ref
from stagejit.interop.torch.translation import Translation
from stagejit.ir.graph import Graph, GraphBuilder, Value
from stagejit.ops.arithmetic import copy
from stagejit.stages.passes import remove_dead_code
from stagejit.stages.stage import Options, Stage
from stagejit.tracing.records import Input


class FirstStage(NamedTuple):
    bundled: HostedStage
    for_hooks: HostedStage
    inputs: list[Input]
    results: tuple[int, ...]  # slots; those without a gradient may be repeated, or be inputs


def first_stage(
    translation: Translation,
    outputs: dict[Ref, Value],
    eagerly_saved: Collection[int],
    exposed: Collection[int],
    options: Options,
    device: torch.device,
) -> FirstStage:
    """The stage that computes `outputs`. The two collections hold storages."""
    graph = remove_dead_code(translation.builder.finish(list(outputs.values())))
    used = {*graph.outputs, *(operand for node in graph.nodes for operand in node.operands)}
    inputs = {value: source for value, source in zip(graph.inputs, translation.inputs) if value in used}
    graph, count = replace(graph, inputs=tuple(inputs)), len(inputs)
    # A place counts through the inputs and then the outputs.
    refs = [None if x.operand is None else translation.refs[x.operand] for x in inputs.values()] + list(outputs)
    shared = {place: ref.storage in eagerly_saved for place, ref in enumerate(refs) if ref and ref.storage in exposed}
    copied = {at for at, x in enumerate(graph.outputs, count) if x in inputs or graph.outputs.count(x) > 1}
    while True:
        stage = Stage(_with_copies(graph, copied), [x.requires_grad for x in inputs.values()], options)
        slots = (*range(count), *stage.results[: len(outputs)])
        # The user may write to these, since eager code doesn't keep them.
        unsafe = {place for place, is_kept in shared.items() if not is_kept and slots[place] in stage.saved}
        if not (tracked := {place for place in unsafe - copied if stage.requires_grad[slots[place]]}):
            break
        copied |= tracked
    ports = [Port(x.operand is not None, x.operand is None) for x in inputs.values()]
    watched = [slots[place] for place, is_kept in shared.items() if is_kept]
    compiled, private = CompiledStage(stage), [slots[place] for place in unsafe]
    bundled, for_hooks = (
        HostedStage(compiled, crossing_for(device), ports, slots[count:], x, watched, private) for x in (True, False)
    )
    return FirstStage(bundled, for_hooks, list(inputs.values()), slots[count:])


def _with_copies(graph: Graph, places: Collection[int]) -> Graph:
    """It reads a private copy of each such input, as one more result, and gives out a copy of each such result."""
    builder = GraphBuilder(graph.stage, graph.inputs)
    renamed = {value: builder(copy, value) for place, value in enumerate(graph.inputs) if place in places}
    private = list(renamed.values())
    for node in graph.nodes:
        builder.copy(node, renamed)
    results = [renamed.get(value, value) for value in graph.outputs]
    results = [builder(copy, x) if place in places else x for place, x in enumerate(results, len(graph.inputs))]
    return builder.finish([*results, *private])

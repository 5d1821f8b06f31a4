"""Makes stage 0 of a segment, so that a later write in place is an error exactly where it is one in eager code.

PyTorch raises in the backward pass if a tensor that it saved has been written to. Our stage saves other values than
eager code does, so two corrections are needed. A tensor that only eager code saves has its version checked all the
same. A tensor that only our stage saves may be written to, so the stage saves a copy of it.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch

from stagejit.closure.compiled_stage import CompiledStage
from stagejit.interop.torch.convention import SlotForm
from stagejit.interop.torch.device_code import device_code_for
from stagejit.interop.torch.records import Ref
from stagejit.interop.torch.stage_function import StageFunction
from stagejit.interop.torch.translation import Translation
from stagejit.ir.graph import Graph, GraphBuilder, Value
from stagejit.ops.arithmetic import copy
from stagejit.stages.passes import remove_dead_code
from stagejit.stages.stage import Options, Stage
from stagejit.tracing.records import Input


class FirstStage(NamedTuple):
    usual: StageFunction
    under_hooks: StageFunction  # for calls under hooks on saved tensors, from which nothing may be hidden
    inputs: list[Input]
    results: tuple[int, ...]  # their slots; a result without a gradient may repeat another, or be an input


def first_stage(
    translation: Translation,
    outputs: dict[Ref, Value],
    eagerly_saved: Collection[int],
    exposed: Collection[int],
    options: Options,
    device: torch.device,
) -> FirstStage:
    """The stage that computes `outputs`.

    eagerly_saved: the storages that eager code saves for the backward pass.
    exposed: the storages that code outside the compiled segments can reach, and so may write to.
    """
    graph = remove_dead_code(translation.graph(list(outputs.values())))
    used = {*graph.outputs, *(operand for node in graph.nodes for operand in node.operands)}
    inputs = {value: source for value, source in zip(graph.inputs, translation.inputs) if value in used}
    graph, count = replace(graph, inputs=tuple(inputs)), len(inputs)
    # A *place* is a position among the inputs followed by the outputs. Unlike a slot, it survives adding copies.
    refs = [None if x.operand is None else translation.refs[x.operand] for x in inputs.values()] + list(outputs)
    shared = {place: ref.storage in eagerly_saved for place, ref in enumerate(refs) if ref and ref.storage in exposed}
    copied = {at for at, x in enumerate(graph.outputs, count) if x in inputs or graph.outputs.count(x) > 1}
    while True:
        stage = Stage(_with_copies(graph, copied), [x.requires_grad for x in inputs.values()], options)
        slots = (*range(count), *stage.results[: len(outputs)])
        # The stage saves these, but the user may write to them, since eager code doesn't save them.
        unsafe = {place for place, is_kept in shared.items() if not is_kept and slots[place] in stage.saved}
        # A copy of one that requires grad must be differentiable, so it is made in the graph, and the stage made again.
        if not (tracked := {place for place in unsafe - copied if stage.requires_grad[slots[place]]}):
            break
        copied |= tracked
    forms = [SlotForm(x.operand is not None, x.operand is None) for x in inputs.values()]
    version_checked = [slots[place] for place, is_kept in shared.items() if is_kept]
    compiled, saved_as_copies = CompiledStage(stage), [slots[place] for place in unsafe]
    usual, under_hooks = (
        StageFunction(
            compiled, device_code_for(device), forms, slots[count:], may_hide, version_checked, saved_as_copies
        )
        for may_hide in (True, False)
    )
    return FirstStage(usual, under_hooks, list(inputs.values()), slots[count:])


def _with_copies(graph: Graph, places: Collection[int]) -> Graph:
    """`graph`, with a copy between the user and each of `places`.

    The nodes read a copy of each such input, and that copy is returned as one more result, so that it is saved and not
    recomputed. Each such result is returned as a copy.
    """
    builder = GraphBuilder(graph.stage, graph.inputs)
    renamed = {value: builder(copy, value) for place, value in enumerate(graph.inputs) if place in places}
    private = list(renamed.values())
    results = builder.inline(graph, [renamed.get(value, value) for value in graph.inputs])
    results = [builder(copy, x) if place in places else x for place, x in enumerate(results, len(graph.inputs))]
    return builder.finish([*results, *private])

"""Prints a trace stage by stage."""

from collections.abc import Iterator, Sequence

from stagejit.closure.replay import Replay
from stagejit.fuse.groups import fusion_groups
from stagejit.fuse.lowering import lower
from stagejit.ir.graph import Graph, Value
from stagejit.ir.printer import Printer
from stagejit.stages.forward_stage import ForwardRequest
from stagejit.stages.passes import renumber
from stagejit.stages.stage import Request, Stage


class Listing(str):
    """Text that shows as itself at the prompt."""

    def __repr__(self) -> str:
        return str(self)


def _body(printer: Printer, graph: Graph, fused: bool) -> Iterator[str]:
    if not fused:
        yield from map(printer.node, graph.nodes)
        return
    count = 0
    for nodes in fusion_groups(graph):
        if len(nodes) == 1:
            yield printer.node(nodes[0])
        else:
            yield f"fusion group {count}:"
            yield from (f"  {printer.node(node)}" for node in nodes)
            count += 1


def stage_lines(
    printer: Printer, stage: Stage, captured: dict[int, str], lowered: bool
) -> tuple[list[str], Sequence[Value]]:
    """The lines of one stage, and the inputs and outputs of the graph that they print.

    `captured` has the inputs that are listed as captured, each with a note of where it comes from.
    """
    optimize = stage.options.optimize
    graph = renumber(lower(stage.graph, optimize) if lowered else stage.graph)
    slots = (*graph.inputs, *graph.outputs)
    lines = [
        f"inputs: {printer.typed(x for i, x in enumerate(graph.inputs) if i not in captured)}",
        f"captured: {', '.join(printer.typed([slots[i]]) + origin for i, origin in captured.items()) or 'none'}",
        *_body(printer, graph, lowered and optimize),
        f"saved: {printer.names(slots[slot] for slot in stage.saved)}",
        f"outputs: {printer.names(slots[slot] for slot in stage.results)}",
    ]
    return [f"stage {stage.number}", *(f"  {line}" for line in lines)], slots


def stage_listing(replay: Replay, lowered: bool) -> Listing:
    """Each stage in its full variant. A later stage takes cotangents, and captures what the one before it saved."""
    printer, lines = Printer(), list(replay.traced.modes)
    captured = {
        i: ""
        for i, each in enumerate(replay.traced.inputs)
        if each.operand is None or each.operand >= replay.traced.argument_count
    }
    for stage, variant in replay.compiled.stage.full_stages():
        own, slots = stage_lines(printer, stage, captured, lowered)
        lines += own
        saved, takes = [slots[slot] for slot in stage.saved], variant.takes if variant else ()
        captured = {i: f" from {printer.name(saved[at])}" for i, at in enumerate(takes) if at < len(saved)}
    return Listing("\n".join(lines))


def variant_name(stage: Stage, request: Request | ForwardRequest | None) -> str:
    """A name that tells this variant of a stage from the others."""
    if request is None:
        return f"stage {stage.number}"
    if isinstance(request, ForwardRequest):
        return f"stage {stage.number} ({request})"
    needed = [index for index, flag in enumerate(request.needed) if flag]
    taps = f" and outputs {list(request.taps)}" if request.taps else ""
    recorded = "" if request.recorded is None else ", recorded"
    return f"stage {stage.number} (cotangents {list(request.seeded)}, for inputs {needed}{taps}{recorded})"


def ran_stages(replay: Replay) -> Iterator[str]:
    """Lines for the modes of the inner gradients, for the variants that have run, and for the backward passes."""
    yield from replay.traced.modes
    for request, compiled in replay.compiled.descendants():
        if compiled.executable is not None:
            stage = compiled.stage
            optimize = stage.options.optimize
            groups = sum(len(nodes) > 1 for nodes in fusion_groups(lower(stage.graph, optimize))) if optimize else 0
            saved = sum(stage.slots[slot].type.nbytes for slot in stage.saved)
            name = variant_name(stage, request) + " under vmap" * compiled.is_batched
            yield f"{name}: fusion groups: {groups}, saved bytes: {saved}"
        for reason in dict.fromkeys(list(compiled.forward_refusals.values())):
            yield f"stage {compiled.stage.number} has no forward mode, so its backward was transposed: {reason}"
    yield from replay.compiled.pass_cache.report()

"""A stage: a graph, what it saves, and the variants of the stage that follows it.

A stage's *slots* are its inputs followed by its outputs. Results and saved values are given as slots, so
an input that is returned or saved is never copied.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from stagejit.eager.opaque import check_supported, opaque
from stagejit.errors import DerivativeOrderError
from stagejit.ir.graph import Graph, Value
from stagejit.stages.activity import backward_path, downstream, independent_parts
from stagejit.stages.derive import derive
from stagejit.stages.passes import remove_dead_code, simplify
from stagejit.stages.saving import choose_saved, values_read


@dataclass(frozen=True)
class Options:
    nderivs: int | None = None
    optimize: bool = True
    backend: str | None = None  # None leaves it to the data
    ndarrays: bool = False  # older pickles lack this field, and get the class's default

    @property
    def shown_depth(self) -> int:
        """The last stage of a listing or a profile."""
        return 1 if self.nderivs is None else self.nderivs


class Request(NamedTuple):
    """What one backward pass has and needs, which selects a variant of the next stage."""

    seeded: tuple[int, ...]  # for each term of a cotangent that is present, its output
    needed: tuple[bool, ...]  # for each input, whether its gradient is
    taps: tuple[int, ...] = ()  # the outputs whose own whole gradient is
    recorded: tuple[bool, ...] | None = None  # if the pass is recorded, which of the terms require grad


class Variant(NamedTuple):
    stage: Stage
    takes: tuple[int, ...]  # its inputs, as positions among the saved values followed by the terms
    gives: tuple[int | None, ...]  # for each input and then each tap of the stage before, its gradient's slot


class Stage:
    """`ends` are the outputs that users see. A batched stage's others are what the unbatched one saves."""

    def __init__(
        self, graph: Graph, requires_grad: Sequence[bool], options: Options, ends: Sequence[int] | None = None
    ) -> None:
        self.number, self.options = graph.stage, options
        for node in graph.nodes:  # before dead code goes, since a write is an effect
            if node.primitive is opaque:
                check_supported(node.attrs["call"], node.attrs["inplace"])
        sources = [value for value, flag in zip(graph.inputs, requires_grad) if flag]
        pinned = downstream(graph, sources).intersection(graph.outputs) if sources else set()
        # Taken before merging can join results that share nothing on the eager tape.
        parts = (
            independent_parts(backward_path(graph, pinned, downstream(graph, sources))[0]) if len(pinned) > 1 else {}
        )
        part_of_result = [parts.get(value) for value in graph.outputs]
        # Lowering simplifies too, which is enough for a stage that nothing will be derived from.
        graph = simplify(graph, pinned, sources) if options.optimize and pinned else remove_dead_code(graph)
        active = downstream(graph, sources) if pinned else set(sources)
        inputs = set(graph.inputs)
        results = [value for value in dict.fromkeys(graph.outputs) if value not in inputs]
        path, _ = backward_path(graph, results, active)

        self.is_last = self.number == options.nderivs
        saved = [] if self.is_last else choose_saved(graph, values_read(path, active))
        outputs = tuple(value for value in dict.fromkeys([*results, *saved]) if value not in inputs)
        self.graph = _without_unused_tapes(replace(graph, outputs=outputs))
        self.slots = (*graph.inputs, *outputs)
        slot_of = {value: slot for slot, value in enumerate(self.slots)}

        self.result_count = len(results)  # the outputs after these are only saved
        self.results = tuple(slot_of[value] for value in graph.outputs)
        seen = self.results if ends is None else [self.results[index] for index in ends]
        self.ends = tuple(dict.fromkeys(slot - len(inputs) for slot in seen if slot >= len(inputs)))
        self.saved = tuple(slot_of[value] for value in saved)
        self.requires_grad = tuple(value in active for value in self.slots)
        self.is_recorded = bool(path)
        used = {operand for node in path for operand in node.operands if operand in active}
        self.feeding = frozenset(index for index, value in enumerate(results) if value in used)
        # A backward pass frees only the part that it runs through, as it would eagerly.
        self.part_count = len(set(parts.values()))
        self.parts = {slot - len(inputs): part for slot, part in zip(self.results, part_of_result) if part is not None}

    def full_request(self) -> Request:
        """A recorded backward pass from every result to every input."""
        inputs = len(self.graph.inputs)
        seeded = tuple(index for index in range(self.result_count) if self.requires_grad[inputs + index])
        return Request(seeded, self.requires_grad[:inputs], recorded=(True,) * len(seeded))

    def full_stages(self) -> Iterator[tuple[Stage, Variant | None]]:
        """This stage and the full ones after it, up to `shown_depth`, each with the way to the next."""
        variant, depth = None, self.options.shown_depth
        if self.number < depth:
            request = self.full_request()
            if self.options.nderivs is None and self.number + 1 == depth:
                request = request._replace(recorded=None)
            variant = self.next(request)
        yield self, variant
        if variant is not None:
            yield from variant.stage.full_stages()

    def next(self, request: Request) -> Variant | None:
        """The stage that answers `request`, or None where every edge that it asks for is null."""
        graph = self.graph
        seeded = [graph.outputs[index] for index in request.seeded]
        asked = [value if needed else None for value, needed in zip(graph.inputs, request.needed)]
        asked += [graph.outputs[index] for index in request.taps]
        targets = [value for value in asked if value is not None]
        path, reached = backward_path(graph, seeded, downstream(graph, targets))
        if not reached:
            return None
        if self.is_last and path:
            raise DerivativeOrderError(
                f"this function was compiled with nderivs={self.number}, and is being differentiated "
                f"{self.number + 1} time(s). Pass nderivs={self.number + 1}, or nderivs=None for any order."
            )
        saved, results = [self.slots[slot] for slot in self.saved], [graph.outputs[index] for index in self.ends]
        builder, gradients = derive(graph, saved, seeded, targets, results)
        derived = remove_dead_code(builder.finish(list(gradients.values())))
        used = {*derived.outputs, *(operand for node in derived.nodes for operand in node.operands)}
        takes = tuple(position for position, value in enumerate(derived.inputs) if value in used)
        if request.recorded is None:
            requires_grad = [False] * len(derived.inputs)
        else:
            requires_grad = [*(self.requires_grad[slot] for slot in self.saved), *request.recorded]
        stage = Stage(
            replace(derived, inputs=tuple(derived.inputs[position] for position in takes)),
            [requires_grad[position] for position in takes],
            self.options,
        )
        slot_of: dict[Value | None, int] = dict(zip(gradients, stage.results))
        return Variant(stage, takes, tuple(slot_of.get(value) for value in asked))


def _without_unused_tapes(graph: Graph) -> Graph:
    """An opaque node records its private tape only if something will differentiate it."""
    if not any(node.primitive is opaque for node in graph.nodes):
        return graph
    used = {*graph.outputs, *(operand for node in graph.nodes for operand in node.operands)}
    nodes = [
        node._replace(attrs={**node.attrs, "recorded": node.outputs[-1] in used}) if node.primitive is opaque else node
        for node in graph.nodes
    ]
    return replace(graph, nodes=tuple(nodes))

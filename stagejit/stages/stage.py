"""A stage: a graph, what it saves, and the variants of the stage that follows it.

A stage's *slots* are its inputs followed by its outputs. Results and saved values are named by slot, so an input
that is returned or saved is never copied.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from stagejit.errors import DerivativeOrderError
from stagejit.ir.graph import Graph, GraphBuilder, Value
from stagejit.stages.activity import backward_path, downstream, independent_parts
from stagejit.stages.derive import derive
from stagejit.stages.masks import MaskPaths, mask_paths
from stagejit.stages.passes import add_saved_results, inline_calls, prune_unused_results, remove_dead_code, simplify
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


class MaskRequest(NamedTuple):
    """The masks that a backward pass brings to a stage, and those that it wants back (see `ops/masking.py`)."""

    given: tuple[int, ...] = ()  # the outputs whose cotangents have a mask
    wanted: tuple[int, ...] = ()  # the inputs whose gradients' masks are of use further back
    read: tuple[int, ...] = ()  # the inputs whose masks will reach a rule that reads them


class Request(NamedTuple):
    """What one backward pass has and needs, which selects a variant of the next stage."""

    seeded: tuple[int, ...]  # for each term of a cotangent that is present, the output that it belongs to
    needed: tuple[bool, ...]  # for each input, whether the pass needs its gradient
    taps: tuple[int, ...] = ()  # the outputs that feed other outputs, and whose total gradient the pass needs
    recorded: tuple[bool, ...] | None = None  # if the pass is recorded, which of the terms require grad
    masks: MaskRequest = MaskRequest()


class Variant(NamedTuple):
    """The next stage for one `Request`, and how it connects to the stage before."""

    stage: Stage
    takes: tuple[int, ...]  # its inputs, as positions among the saved values, then the terms, then the given masks
    # The slots of its results: a gradient for each input of the stage before, then for each tap, then the wanted
    # masks. None stands for an absent gradient, and for a mask that covers every element.
    gives: tuple[int | None, ...]


class Stage:
    """Simplifies a graph for the inputs that require grad, and adds the values to save as further outputs.

    `ends` are the positions of the results that the user sees, by default all. A stage that was batched for `vmap`
    also returns what the original saves, and those results aren't among its ends.
    """

    def __init__(
        self, graph: Graph, requires_grad: Sequence[bool], options: Options, ends: Sequence[int] | None = None
    ) -> None:
        self.number, self.options = graph.stage, options
        graph = inline_calls(graph)
        sources = [value for value, flag in zip(graph.inputs, requires_grad) if flag]
        pinned = downstream(graph, sources).intersection(graph.outputs) if sources else set()
        # The independent parts are found before simplifying, which could join results that share nothing eagerly.
        parts = (
            independent_parts(backward_path(graph, pinned, downstream(graph, sources))[0]) if len(pinned) > 1 else {}
        )
        part_of_result = [parts.get(value) for value in graph.outputs]
        # Lowering simplifies too, which is enough for a stage that nothing will be derived from.
        graph = simplify(graph, pinned, sources) if options.optimize and pinned else remove_dead_code(graph)
        active = downstream(graph, sources) if pinned else set(sources)
        self.is_last = self.number == options.nderivs
        if pinned and not self.is_last and (saving := add_saved_results(graph, active)) is not graph:
            graph, active = saving, downstream(saving, sources)
        inputs = set(graph.inputs)
        results = [value for value in dict.fromkeys(graph.outputs) if value not in inputs]
        path, _ = backward_path(graph, results, active)

        saved = [] if self.is_last else choose_saved(graph, values_read(path, active))
        outputs = tuple(value for value in dict.fromkeys([*results, *saved]) if value not in inputs)
        self.graph = prune_unused_results(replace(graph, outputs=outputs))
        self.slots = (*graph.inputs, *outputs)
        slot_of = {value: slot for slot, value in enumerate(self.slots)}

        self.result_count = len(results)  # the outputs after these are only saved
        self.results = tuple(slot_of[value] for value in graph.outputs)
        seen = self.results if ends is None else [self.results[index] for index in ends]
        self.ends = tuple(dict.fromkeys(slot - len(inputs) for slot in seen if slot >= len(inputs)))
        self.saved = tuple(slot_of[value] for value in saved)
        self.requires_grad = tuple(value in active for value in self.slots)
        self.is_recorded = bool(path)
        self.mask_paths = mask_paths(self.graph, active) if path else MaskPaths()
        used = {operand for node in path for operand in node.operands if operand in active}
        # The results that other results are computed from.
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
        masked, read = (
            [graph.outputs[at] for at in request.masks.given],
            [graph.inputs[at] for at in request.masks.read],
        )
        builder, gradients, masks = derive(graph, saved, seeded, targets, results, masked, read)
        answers = [value and gradients.get(value) for value in asked]
        answers += [(mask := masks.get(graph.inputs[at])) and mask.array(builder) for at in request.masks.wanted]
        if request.recorded is None:
            requires_grad = [False] * len(builder.inputs)
        else:
            requires_grad = [
                *(self.requires_grad[slot] for slot in self.saved),
                *request.recorded,
                *[False] * len(masked),
            ]
        return self.variant(builder, answers, requires_grad, self.number + 1)

    def variant(
        self, builder: GraphBuilder, answers: Sequence[Value | None], requires_grad: Sequence[bool], number: int
    ) -> Variant:
        """The later stage that computes the `answers`, without the inputs that it doesn't use."""
        derived = remove_dead_code(builder.finish(list(filter(None, answers))))
        used = {*derived.outputs, *(operand for node in derived.nodes for operand in node.operands)}
        takes = tuple(position for position, value in enumerate(derived.inputs) if value in used)
        graph = replace(derived, inputs=tuple(derived.inputs[position] for position in takes), stage=number)
        stage = Stage(graph, [requires_grad[position] for position in takes], self.options)
        slots = iter(stage.results)
        return Variant(stage, takes, tuple(next(slots) if answer else None for answer in answers))

"""The plan of a backward pass: its compiled stage, and what it does to the tape."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from stagejit.backends.interface import BEFORE_SPECIALISING
from stagejit.backends.repeats import build_with_repeats
from stagejit.eager.passes.fold import UNFOLDING, Blueprint, Fold, Release, stub_class
from stagejit.eager.passes.outline import Description, describe, filled_entries
from stagejit.eager.passes.patterns import Pattern
from stagejit.eager.passes.recognition import Recogniser, recogniser
from stagejit.eager.passes.twin import NEW_FOLD, Address, TwinWalk, as_value
from stagejit.eager.tape import Edge, TapeNode, Var, new_var
from stagejit.errors import UnsupportedError
from stagejit.ir.graph import Constant, Graph, Value
from stagejit.ir.interpreter import picker
from stagejit.stages.derive import DerivativeBuilder
from stagejit.stages.passes import remove_dead_code
from stagejit.stages.saving import choose_saved

if TYPE_CHECKING:
    from stagejit.eager.passes.cache import PassCache

_MOST_RECOGNISED_NODES = 500  # Python takes about a tenth of a second to compile the code for so many
_FREE_RANGES, _RANGES_PER_DOUBLING, _MOST_RANGES_COUNTED = 6, 4, 1024


class RareSizesError(Exception):
    """The plan would have to be compiled for another range of sizes, which hasn't come often enough to pay for that."""


class Plan:
    """Does to a tape that matches its pattern all that a walk would. Making one raises if that can't be done."""

    def __init__(self, pattern: Pattern, cache: PassCache) -> None:
        self.pattern, self.cache, walk = pattern, cache, TwinWalk(pattern.outline)
        self.is_short = len(pattern.outline.settings) <= _MOST_RECOGNISED_NODES
        self.followers: list[weakref.ref[Plan]] = []  # the short plans that have run just after this one
        gradients = [as_value(x.data) for x in walk.gradients.values()]
        self._blueprint: Blueprint | None = None
        saved: Sequence[Value] = ()
        self._outside: Sequence[Address] = ()
        if walk.added:
            self._blueprint, saved, outside = _blueprint_of(walk.added, walk.builder.finish(gradients), cache)
            self._outside = [walk.addresses[node] for node in outside]
        self._targets = [(*walk.addresses[node], output) for node, output in walk.gradients]
        self._gradient_edges = [x.edge and (*walk.addresses[x.edge[0]], x.edge[1]) for x in walk.gradients.values()]
        addresses = [*self._outside, *self._targets, *filter(None, self._gradient_edges)]
        self._makes_stubs = any(place != NEW_FOLD and at is not None for place, at, *_ in addresses)  # of older folds
        self._requests: Counter[tuple[Any, ...]] = Counter()  # for ranges of sizes that it isn't compiled for
        self._ranges: set[tuple[Any, ...]] = set()  # those that it is compiled for
        self._compile(walk, gradients, saved)
        self._note_releases(walk)

    @cached_property
    def recognise(self) -> Recogniser:
        return recogniser(self.pattern.outline)

    def _compile(self, walk: TwinWalk, gradients: Sequence[Value], saved: Sequence[Value]) -> None:
        """A *slot* is a position among the described arrays followed by the stage's outputs."""
        inputs = walk.builder.inputs
        slots = {value: slot for slot, value in enumerate(dict.fromkeys([*inputs, *gradients, *saved]))}
        graph = walk.graph(list(slots)[len(inputs) :])
        used = {operand for node in graph.nodes for operand in node.operands}
        graph = replace(graph, inputs=tuple(x for x in inputs if x in used))
        self._executable = build_with_repeats(walk.backend, graph)
        self._take, self._pick_gradients, self._pick_saved = (
            picker([slots[x] for x in values]) for values in (graph.inputs, gradients, saved)
        )

    def _note_releases(self, walk: TwinWalk) -> None:
        self._releases: list[Release] = []
        in_folds: dict[int, list[Release]] = defaultdict(list)
        for node, outputs in walk.releases:
            place, own_place = walk.addresses[node]
            if own_place is None:
                self._releases.append((place, outputs))
            else:
                in_folds[place].append((own_place, outputs))
        self._advances = [(place, *_after_releases(walk.folds[place], each)) for place, each in in_folds.items()]

    def run(self, description: Description, sizes: tuple[int, ...]) -> dict[Edge, Var]:
        """If this raises, the tape is as it was."""
        _, arrays, nodes = description
        inputs = self._take(arrays)
        outputs = copy_context().run(self._run_sized, inputs, sizes) if sizes else self._executable.run(*inputs)
        if not self._makes_stubs:
            return self._commit(nodes, [*arrays, *outputs], sizes)
        with UNFOLDING:
            return self._commit(nodes, [*arrays, *outputs], sizes)

    def _run_sized(self, inputs: Sequence[Any], sizes: tuple[int, ...]) -> Sequence[Any]:
        BEFORE_SPECIALISING.set(self._admit)
        return self._executable.run(*inputs, sizes=sizes)

    def _admit(self, ranges: tuple[Any, ...]) -> None:
        """A pass through several calls has the sizes of all, and their ranges may never come in one combination twice.

        So after the first few, a combination has to come more and more often before it is compiled for.
        """
        if ranges not in self._ranges and (len(self._ranges) + 1) * len(ranges) > _FREE_RANGES:
            if len(self._requests) >= _MOST_RANGES_COUNTED:
                self._requests.clear()
            self._requests[ranges] += 1
            if self._requests[ranges] < 4 << len(self._ranges) // _RANGES_PER_DOUBLING:
                raise RareSizesError("its sizes come in too many combinations, and only the frequent ones are compiled")
        self._ranges.add(ranges)

    def _commit(self, places: list[Any], slots: Sequence[Any], sizes: tuple[int, ...]) -> dict[Edge, Var]:
        if self._blueprint is not None:
            outside = [places[place] if at is None else places[place].node(at) for place, at in self._outside]
            places.append(Fold(self._blueprint, sizes, self._pick_saved(slots), [(node, 0) for node in outside]))
        found = {}
        for (place, at, output), link, data in zip(self._targets, self._gradient_edges, self._pick_gradients(slots)):
            edge = link and (places[link[0]] if link[1] is None else places[link[0]].node(link[1]), link[2])
            found[places[place] if at is None else places[place].node(at), output] = new_var((data, edge))
        for place, outputs in self._releases:
            places[place].release(outputs)
        for place, blueprint, keep in self._advances:
            places[place].advance(blueprint, keep)
        return found


def _blueprint_of(
    nodes: Sequence[TapeNode], graph: Graph, cache: PassCache
) -> tuple[Blueprint, Sequence[Value], Sequence[TapeNode]]:
    """The blueprint of the nodes that a pass added, the values to save for them, and the older nodes that they use."""
    outline, arrays, places = describe(nodes)
    if any(node.contents()[0] is None for node in nodes):
        raise UnsupportedError("it records a loop or a root outside of a compiled function")
    read = list(map(as_value, arrays))
    saved = choose_saved(graph, [x for x in dict.fromkeys(read) if not isinstance(x, Constant)])
    recalling = DerivativeBuilder(graph, saved, set())
    recall = recalling.builder.finish(list(map(recalling.recall, read)))
    stubs = [(stub_class(cast(type, type(node))), node.primitive) for node in nodes]
    return Blueprint(outline, stubs, recall, cache), saved, places[len(nodes) :]


def _after_releases(twin: Fold, releases: Sequence[Release]) -> tuple[Blueprint, Callable[..., Sequence[Any]]]:
    """The fold's next blueprint, and a picker of the arrays from which the nodes that aren't freed are recalled."""
    blueprint = twin.blueprint
    described = enumerate(filled_entries(blueprint.outline, blueprint.recall.outputs))
    live = [x for at, entry in described if twin.node(at).contents()[2] for x in entry.held if isinstance(x, Value)]
    recalls = remove_dead_code(replace(blueprint.recall, outputs=tuple(live))).nodes
    used = {*live, *(operand for node in recalls for operand in node.operands)}
    keep = picker([at if x in used else -1 for at, x in enumerate(blueprint.recall.inputs)])
    return replace(blueprint, releases=(*blueprint.releases, *releases)), keep

"""Makes the plan of a backward pass, and runs it.

The engine walks a *twin* of the tape, which holds graph values in place of arrays. That leaves the graph of the pass,
the nodes that the walk released and, with `create_graph`, the nodes that it added.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from stagejit.backends.repeats import build_with_repeats
from stagejit.eager.engine import backpropagate, history
from stagejit.eager.interception import Interceptor, intercepting
from stagejit.eager.passes.fold import UNFOLDING, Blueprint, Fold, Release, Stub, stub_class
from stagejit.eager.passes.outline import Description, Entry, describe, edges_between, entries, filled_entries
from stagejit.eager.passes.patterns import Pattern
from stagejit.eager.tape import Contents, Edge, Leaf, TapeNode, Var, new_var, next_order
from stagejit.errors import UnsupportedError
from stagejit.ir.graph import Constant, Graph, GraphBuilder, Node, Value, nested_nodes
from stagejit.ir.interpreter import picker
from stagejit.ir.primitive import Primitive
from stagejit.ir.sizes import substitute
from stagejit.ir.types import Type
from stagejit.stages.calls import call
from stagejit.stages.derive import DerivativeBuilder
from stagejit.stages.passes import remove_dead_code
from stagejit.stages.saving import choose_saved
from stagejit.stages.stage import Stage

if TYPE_CHECKING:
    from stagejit.eager.passes.cache import PassCache

_HOST_BACKENDS = {"cpu", "numpy"}


class PassArguments(TapeNode):
    """What a pass is asked for, as a node to describe. Its edges are the roots, the cotangents' and the targets."""

    __slots__ = ("_contents",)

    def __init__(
        self, seeds: Sequence[tuple[Edge, Var]], targets: Collection[Edge] | None, create_graph: bool, retain: bool
    ) -> None:
        roots, cotangents = zip(*seeds)
        datas, edges = zip(*cotangents)
        self.edges = (*roots, *edges, *(targets or ()))
        self._contents = (targets is None, bool(create_graph), bool(retain)), (), datas

    def contents(self) -> Contents:
        return self._contents


class _Unknown(TapeNode):
    """The twin of a node whose contents are unknown. A pass may end there, but can't be compiled through it."""

    __slots__ = ()

    def backward(self, *_: Any) -> NoReturn:
        raise UnsupportedError("it goes through a node that runs in Python, such as that of a Function")


class _PassBuilder(Interceptor):
    """Adds what the engine computes to a graph."""

    def __init__(self) -> None:
        super().__init__()
        self.builder = GraphBuilder()
        self.backends: set[str] = set()
        self.releases: list[tuple[TapeNode, tuple[int, ...]]] = []
        self._graphs: dict[tuple[Stage, tuple[Any, ...]], Graph] = {}

    def __call__(self, primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
        return self.builder(primitive, *operands, **attrs)

    def input(self, kind: type, array_type: Type) -> Value:
        if kind is not np.ndarray:
            raise UnsupportedError("its arrays are not on the host")
        return self.builder.input(array_type)

    def inlined_stage(self, stage: Stage, datas: Sequence[Any], sizes: tuple[Any, ...]) -> Sequence[Any]:
        if (stage, sizes) not in self._graphs:
            if not stage.options.optimize:
                raise UnsupportedError("it goes through a function that was compiled with optimize=False")
            self.backends.add(stage.options.backend or "cpu")
            self._graphs[stage, sizes] = stage.graph.with_sizes(sizes) if sizes else stage.graph
        return self.builder.emit(call, tuple(map(_as_value, datas)), {"body": self._graphs[stage, sizes]})

    def note_release(self, node: TapeNode, outputs: Any) -> None:
        self.releases.append((node, tuple(outputs)))

    def copy(self, node: Node, operands: list[Any], sizes: Sequence[Any]) -> Sequence[Value]:
        return node.primitive.results(self(node.primitive, *operands, **substitute(node.attrs, sizes)))

    def backend(self) -> str:
        """The back end of the stages that the pass goes through. Raises if they can't be joined."""
        nodes = [*self.builder.nodes, *(node for graph in self._graphs.values() for node in graph.nodes)]
        if any(node.primitive.runs_in_python for node in nested_nodes(nodes)):
            raise UnsupportedError("it goes through an operation that runs in Python, such as a Function")
        if len(self.backends) != 1 or not self.backends <= _HOST_BACKENDS:
            raise UnsupportedError(f"it runs stages on {' and '.join(sorted(self.backends)) or 'no back end'}")
        return min(self.backends)


def _as_value(data: Any) -> Value:
    return data if isinstance(data, Value) else Constant(np.asarray(data))


def _twin_tape(described: Sequence[Entry]) -> dict[int, TapeNode]:
    """The twin of the node at each place. The last entry is that of the `PassArguments`, which needs none."""
    links = [link for entry in described for link in entry.links if link]
    twins: dict[int, TapeNode] = {place: _Unknown(()) for place, _ in links if place >= len(described)}
    stubs = defaultdict(list)  # by the place of their fold, which comes after them
    for place, (kind, label, settings, own_links, held) in enumerate(described[:-1]):
        if issubclass(kind, Stub):
            ((fold_place, own_place),) = filter(None, own_links)
            stubs[fold_place].append((place, own_place))
            continue
        edges = edges_between(own_links, twins)
        if kind is Fold:
            twins[place] = fold = Fold(label, settings, held, edges)
            twins.update({stub_place: fold.node(own_place) for stub_place, own_place in stubs[place]})
        else:
            twins[place] = twin = object.__new__(kind if label is not None or kind is Leaf else _Unknown)
            twin.restore(label, settings, held, edges)
            TapeNode.__init__(twin, edges)
    return twins


def _with_recalls_sunk(graph: Graph, recalls: Sequence[Node]) -> Graph:
    """Moves each of the `recalls`, which the graph starts with, to just before its first use."""
    waiting = {output: node for node in recalls for output in node.outputs}
    nodes: list[Node] = []

    def add_recalls(values: Sequence[Value]) -> None:
        for value in values:
            if (recall := waiting.pop(value, None)) is not None:
                add_recalls(recall.operands)  # the chains are short
                nodes.append(recall)

    for node in graph.nodes[len(recalls) :]:
        add_recalls(node.operands)
        nodes.append(node)
    add_recalls(graph.outputs)
    return remove_dead_code(replace(graph, nodes=tuple(nodes)))


class Plan:
    """Does to a tape that matches its pattern all that a walk would. Making one raises if that can't be done."""

    def __init__(self, pattern: Pattern, cache: PassCache) -> None:
        self.pattern = pattern
        interceptor = _PassBuilder()
        builder = interceptor.builder
        described = list(entries(pattern.outline, interceptor.input))
        twins, arguments = _twin_tape(described), described[-1]

        # A node is found by its place in the description, or by the place of a fold and its own place within that.
        self._places: dict[TapeNode, tuple[int, int | None]] = {}
        folds = {place: twin for place, twin in twins.items() if type(twin) is Fold}
        for place, fold in folds.items():
            fold.unfold(interceptor.copy)
            self._places |= {fold.node(at): (place, at) for at in range(len(fold.blueprint.stubs))}
        self._places = {twin: (place, None) for place, twin in twins.items()} | self._places
        recalls, before = list(builder.nodes), {node: node.contents() for node in self._places}

        to_all_leaves, create_graph, retain = arguments.label
        edges, cotangents = edges_between(arguments.links, twins), arguments.held
        count, start = len(cotangents), next_order()
        seeds: Any = [(root, new_var(pair)) for root, pair in zip(edges, zip(cotangents, edges[count:]))]
        targets: Any = None if to_all_leaves else edges[2 * count :]
        with intercepting(interceptor):
            found = backpropagate(seeds, targets, create_graph, retain)
        backend, gradients = interceptor.backend(), [_as_value(x.data) for x in found.values()]
        self._note_releases(interceptor.releases, before, folds)

        self._blueprint: Blueprint | None = None
        saved: Sequence[Value] = ()
        outside: Sequence[TapeNode] = ()
        new_nodes = sorted(history([x.edge for x in found.values() if x.edge], start), key=attrgetter("order"))
        if new_nodes:
            self._blueprint, saved, outside = _blueprint_of(new_nodes, builder.finish(gradients), cache)
        self._places |= {node: (-1, at) for at, node in enumerate(new_nodes)}  # the new fold is appended to the places
        self._outside = [self._places[node] for node in outside]
        self._targets = [(*self._places[node], output) for node, output in found]
        self._gradient_edges = [x.edge and (*self._places[x.edge[0]], x.edge[1]) for x in found.values()]
        del self._places

        given = set(builder.inputs)
        outputs = [x for x in dict.fromkeys([*gradients, *saved]) if x not in given]
        graph = _with_recalls_sunk(builder.finish(outputs), recalls)
        used = {operand for node in graph.nodes for operand in node.operands}
        taken = {at: value for at, value in enumerate(builder.inputs) if value in used}
        self._executable = build_with_repeats(backend, replace(graph, inputs=tuple(taken.values())))
        slots = {value: at for at, value in enumerate([*builder.inputs, *outputs])}
        self._take = picker(list(taken))
        self._pick_gradients, self._pick_saved = (picker([slots[x] for x in each]) for each in (gradients, saved))

    def _note_releases(
        self, releases: Sequence[tuple[TapeNode, Any]], before: dict[TapeNode, Contents], folds: dict[int, Fold]
    ) -> None:
        """Works out what to free after each run, from what the walk freed on the twin tape."""
        self._releases: list[Release] = []
        within: dict[int, list[Release]] = defaultdict(list)
        for node, outputs in releases:
            label, _, held = node.contents()
            if label != before[node][0] or len(held) != len(before[node][2]):
                place, own_place = self._places[node]
                if own_place is None:
                    self._releases.append((place, outputs))
                else:
                    within[place].append((own_place, outputs))
        self._advances = [(place, *_after_releases(folds[place], each)) for place, each in within.items()]

    def run(self, description: Description, sizes: tuple[int, ...]) -> dict[Edge, Var]:
        """If this raises, the tape is as it was."""
        _, arrays, nodes = description
        slots = [*arrays, *self._executable.run(*self._take(arrays), sizes=sizes)]
        with UNFOLDING:
            return self._commit(nodes, slots, sizes)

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
        for place, blueprint, kept in self._advances:
            places[place].advance(blueprint, kept)
        return found


def _blueprint_of(
    nodes: Sequence[TapeNode], graph: Graph, cache: PassCache
) -> tuple[Blueprint, Sequence[Value], Sequence[TapeNode]]:
    """The blueprint of the nodes that a pass added, the values to save for them, and the older nodes that they use."""
    outline, arrays, places = describe(nodes)
    if any(node.contents()[0] is None for node in nodes):
        raise UnsupportedError("it records a loop or a root outside of a compiled function")
    read = list(map(_as_value, arrays))
    saved = choose_saved(graph, [x for x in dict.fromkeys(read) if not isinstance(x, Constant)])
    recalling = DerivativeBuilder(graph, saved, set())
    recall = recalling.builder.finish(list(map(recalling.recall, read)))
    stubs = [(stub_class(cast(type, type(node))), node.primitive) for node in nodes]
    return Blueprint(outline, stubs, recall, cache), saved, places[len(nodes) :]


def _after_releases(twin: Fold, releases: Sequence[Release]) -> tuple[Blueprint, list[bool]]:
    """The fold's next blueprint, and which of its arrays the nodes that aren't freed are recalled from."""
    blueprint = twin.blueprint
    described = enumerate(filled_entries(blueprint.outline, blueprint.recall.outputs))
    live = [x for at, entry in described if twin.node(at).contents()[2] for x in entry.held if isinstance(x, Value)]
    recalls = remove_dead_code(replace(blueprint.recall, outputs=tuple(live))).nodes
    used = {*live, *(operand for node in recalls for operand in node.operands)}
    return replace(blueprint, releases=(*blueprint.releases, *releases)), [x in used for x in blueprint.recall.inputs]

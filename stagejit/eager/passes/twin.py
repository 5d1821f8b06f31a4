"""Lets the engine walk a *twin* of the tape, which holds graph values in place of arrays.

That leaves the graph of the pass, the nodes that the walk released and, with `create_graph`, the nodes that it added.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, NoReturn

import numpy as np

from stagejit.eager.engine import backpropagate, history
from stagejit.eager.interception import Interceptor, intercepting
from stagejit.eager.passes.fold import Fold, Stub
from stagejit.eager.passes.outline import Entry, Outline, edges_between, entries
from stagejit.eager.tape import Contents, Edge, Leaf, TapeNode, Var, new_var, next_order
from stagejit.errors import UnsupportedError
from stagejit.ir.graph import Constant, Graph, GraphBuilder, Node, Value, nested_nodes
from stagejit.ir.primitive import Primitive
from stagejit.ir.sizes import substitute
from stagejit.ir.types import Type
from stagejit.stages.calls import call
from stagejit.stages.passes import remove_dead_code
from stagejit.stages.stage import Stage

_HOST_BACKENDS = {"cpu", "numpy"}

# Where a plan finds a node: its place in the description and None, or the place of a fold and its own place in that.
Address = tuple[int, int | None]
NEW_FOLD = -1  # the place of the fold that the pass itself leaves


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
        body = self._graphs[stage, sizes]
        return self.builder.emit(call, tuple(map(as_value, datas)), {"body": body}) if body.outputs else ()

    def note_release(self, node: TapeNode, outputs: Any) -> None:
        self.releases.append((node, tuple(outputs)))

    def copy(self, node: Node, operands: list[Any], sizes: Sequence[Any]) -> Sequence[Value]:
        return node.primitive.results(self(node.primitive, *operands, **substitute(node.attrs, sizes)))

    def backend(self) -> str:
        """The back end of the stages that the pass goes through. Raises if they can't be joined."""
        nodes = [*self.builder.nodes, *(node for graph in self._graphs.values() for node in graph.nodes)]
        if any(node.primitive.runs_in_python for node in nested_nodes(nodes)):
            raise UnsupportedError("it goes through an operation that runs in Python, such as a Function")
        if not self.backends:
            raise UnsupportedError("it ends before it reaches a compiled function")
        if len(self.backends) > 1 or not self.backends <= _HOST_BACKENDS:
            raise UnsupportedError(f"its stages run on {' and '.join(map(repr, sorted(self.backends)))}")
        return min(self.backends)


def as_value(data: Any) -> Value:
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
            if label is None:
                raise UnsupportedError("an earlier pass over its tape was interrupted, or is running in another thread")
            twins[place] = fold = Fold(label, settings, held, edges)
            twins.update({stub_place: fold.node(own_place) for stub_place, own_place in stubs[place]})
        else:
            twins[place] = twin = object.__new__(kind if label is not None or kind is Leaf else _Unknown)
            twin.restore(label, settings, held, edges)
            TapeNode.__init__(twin, edges)
    return twins


class TwinWalk:
    """The outcome of the walk. Making one raises what the real walk would, or else says why it can't be compiled.

    gradients: by the twins of the targets.
    added: the nodes that the walk recorded, in order.
    releases: each node in which the walk freed something, with the outputs that it came from.
    folds: the twins of the folds, by place. They are unfolded.
    addresses: those of the twins and of the added nodes.
    """

    def __init__(self, outline: Outline) -> None:
        interceptor = _PassBuilder()
        self.builder = interceptor.builder
        described = list(entries(outline, interceptor.input))
        twins, arguments = _twin_tape(described), described[-1]
        self.folds = {place: twin for place, twin in twins.items() if type(twin) is Fold}
        self.addresses: dict[TapeNode, Address] = {twin: (place, None) for place, twin in twins.items()}
        for place, fold in self.folds.items():
            fold.unfold(interceptor.copy)
            self.addresses |= {fold.node(at): (place, at) for at in range(len(fold.blueprint.stubs))}
        self._recalls, before = list(self.builder.nodes), {node: _state(node) for node in self.addresses}

        to_all_leaves, create_graph, retain = arguments.label
        edges, count, start = edges_between(arguments.links, twins), len(arguments.held), next_order()
        seeds: Any = [(root, new_var(pair)) for root, pair in zip(edges, zip(arguments.held, edges[count:]))]
        targets: Any = None if to_all_leaves else edges[2 * count :]
        with intercepting(interceptor):
            self.gradients = backpropagate(seeds, targets, create_graph, retain)

        self.backend = interceptor.backend()
        self.releases = [(node, outputs) for node, outputs in interceptor.releases if _state(node) != before[node]]
        ends = [x.edge for x in self.gradients.values() if x.edge]
        self.added = sorted(history(ends, start), key=attrgetter("order"))
        self.addresses |= {node: (NEW_FOLD, at) for at, node in enumerate(self.added)}

    def graph(self, outputs: Sequence[Value]) -> Graph:
        """What the folds recall is moved from the start to its first use, so that the two fall in one segment."""
        waiting = {output: node for node in self._recalls for output in node.outputs}
        nodes: list[Node] = []

        def add_recalls(values: Sequence[Value]) -> None:
            for value in values:
                if (recall := waiting.pop(value, None)) is not None:
                    add_recalls(recall.operands)  # the chains are short
                    nodes.append(recall)

        for node in self.builder.nodes[len(self._recalls) :]:
            add_recalls(node.operands)
            nodes.append(node)
        add_recalls(outputs)
        return remove_dead_code(replace(self.builder.finish(outputs), nodes=tuple(nodes)))


def _state(node: TapeNode) -> tuple[Any, int]:
    """Changes when the node frees anything."""
    label, _, held = node.contents()
    return label, len(held)

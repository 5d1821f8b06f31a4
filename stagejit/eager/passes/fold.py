"""One node that stands for all the nodes that a recorded backward pass would have added to the tape.

A later pass that is compiled too takes the *fold* as a whole, so it is short however long the first one was. Anything
else that looks at the tape first *unfolds* it, which builds exactly the nodes that a walk would have recorded. So what
is freed, what raises and what counts against `nderivs` don't depend on whether a pass was compiled.

The gradients' edges can't wait for that. They lead to *stubs*, which are nodes of the fold that exist already but have
no contents yet. A stub's only edge leads to its fold.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, cast

from stagejit.eager.passes.outline import Outline, edges_between, filled_entries
from stagejit.eager.tape import Contents, TapeNode, reserve_orders
from stagejit.ir.evaluation import evaluate_node
from stagejit.ir.graph import Graph, Node
from stagejit.ir.interpreter import Interpreter
from stagejit.ir.primitive import Primitive
from stagejit.ir.sizes import substitute
from stagejit.locks import Lock

if TYPE_CHECKING:
    from stagejit.eager.passes.cache import PassCache

Release = tuple[int, Any]  # a node's place, and the outputs from which a pass went through it

# Threads may share a tape. This keeps one from unfolding a fold while another makes a stub of it.
UNFOLDING = Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=UNFOLDING.acquire, after_in_parent=UNFOLDING.release, after_in_child=UNFOLDING.release)


@dataclass(frozen=True, eq=False)
class Blueprint:
    """What all the folds from one plan have in common.

    outline: that of the nodes. Its sizes may be symbols, whose values each fold has.
    stubs: for each node, the class of its stub and its primitive.
    recall: computes the outline's arrays from those that the fold holds, which are fewer.
    releases: what later passes have freed.
    """

    outline: Outline
    stubs: Sequence[tuple[type[TapeNode], Primitive | None]]
    recall: Graph
    cache: PassCache
    releases: tuple[Release, ...] = ()


class Stub:
    """Is mixed into the class that a stub will have once it is unfolded."""

    __slots__ = ()

    edges: Sequence[Any]
    pass_cache = None

    def contents(self) -> Contents:
        return None, (), ()

    def unfold(self) -> None:
        if type(fold := self.edges[0][0]) is Fold:  # or else another thread has just done so
            fold.unfold()


@cache
def stub_class(kind: type) -> type[TapeNode]:
    return type(f"{kind.__name__}Stub", (Stub, kind), {"__slots__": ()})


class Fold(TapeNode):
    """Its edges lead to the older nodes that its own nodes use, and its `order` is just after theirs.

    An array in `held` is None once nothing needs it any more.
    """

    __slots__ = ("_is_opened", "_stubs", "_unfolded", "blueprint", "held", "sizes")

    def __init__(self, blueprint: Blueprint, sizes: Sequence[Any], held: Sequence[Any], edges: Sequence[Any]) -> None:
        self.blueprint, self.sizes, self.held, self.edges = blueprint, sizes, held, edges
        self.order = reserve_orders(len(blueprint.stubs))
        self._stubs: dict[int, weakref.ref[TapeNode]] = {}  # weak, since a cycle would keep the arrays alive
        self._is_opened = False  # from here on it may be partly unfolded, so no plan may take it as a whole
        self._unfolded: list[TapeNode] | None = None

    @property
    def pass_cache(self) -> PassCache:
        return self.blueprint.cache

    def contents(self) -> Contents:
        return None if self._is_opened else self.blueprint, self.sizes, self.held

    def node(self, place: int) -> TapeNode:
        """One of the nodes that the fold stands for. It is a stub until the fold is unfolded."""
        if self._unfolded is not None:
            return self._unfolded[place]
        if (known := self._stubs.get(place)) is None or (stub := known()) is None:
            kind, primitive = (stubs := self.blueprint.stubs)[place]
            stub = cast(Any, object.__new__(kind))
            stub.edges, stub.order = ((self, place),), self.order - len(stubs) + place
            if primitive is not None:
                stub.primitive = primitive
            self._stubs[place] = weakref.ref(stub)
        return stub

    def unfold(self, apply: Callable[[Node, list[Any], Sequence[Any]], Sequence[Any]] = evaluate_node) -> None:
        """Builds the nodes. `apply` applies a graph's node to operands, given the values of the symbols."""
        with UNFOLDING:
            if self._unfolded is not None:
                return
            self._is_opened = True
            blueprint, kept = self.blueprint, self.held  # together, since `advance` changes both without the lock
            outline = blueprint.outline
            if self.sizes:
                outline = Outline(outline.structure, *([substitute(x, self.sizes) for x in xs] for xs in outline[1:]))
            arrays = Interpreter(partial(self._recall, apply)).run(blueprint.recall, kept)
            nodes = [*map(self.node, range(len(blueprint.stubs))), *(edge[0] for edge in self.edges if edge)]
            released: dict[int, list[Any]] = {}
            for place, outputs in blueprint.releases:
                released.setdefault(place, []).append(outputs)
            for place, (kind, label, settings, links, held) in enumerate(filled_entries(outline, arrays)):
                node, edges = nodes[place], edges_between(links, nodes)
                kind.restore(node, label, settings, held, edges)
                node.__class__ = kind
                for outputs in released.get(place, ()):
                    node.release(outputs)
                node.edges = edges  # last, since a pass in another thread takes it for a sign that the node is whole
            self._unfolded = nodes

    def _recall(self, apply: Callable[..., Sequence[Any]], node: Node, operands: list[Any]) -> Sequence[Any]:
        is_freed = any(x is None for x in operands)
        return [None] * len(node.outputs) if is_freed else apply(node, operands, self.sizes)

    def advance(self, blueprint: Blueprint, keep: Callable[[Sequence[Any]], Sequence[Any]]) -> None:
        """Notes that a compiled pass has freed some nodes.

        `keep` is given the held arrays followed by None, and picks that None in place of each one that is now unused.
        """
        self.blueprint, self.held = blueprint, keep((*self.held, None))

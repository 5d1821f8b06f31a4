"""The autograd closure: one run of a stage as one node of the eager tape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stagejit.closure.compiled_stage import CompiledStage
from stagejit.eager.batcher import Batcher, Lane
from stagejit.eager.context import TRACER
from stagejit.eager.tape import Edge, TapeNode, Terms, Var, freed_error, new_var, next_order, owned, record
from stagejit.ir.primitive import Apply


class Closure(TapeNode):
    """Holds one call's saved values. Its backward is the closure of the next stage."""

    __slots__ = ("compiled", "feeding", "saved", "sizes", "spent")

    # The next stage adds terms as it reads them, which saves a pass over memory. Each count is a variant.
    most_terms = 3

    def __init__(
        self, compiled: CompiledStage, edges: Sequence[Edge | None], slots: Sequence[Any], sizes: tuple[int, ...]
    ) -> None:
        self.edges, self.order, self.sizes = edges, next_order(), sizes
        self.compiled, self.feeding = compiled, compiled.stage.feeding
        self.saved: Sequence[Any] | None = compiled.pick_saved(slots)
        self.spent: set[Any] | None = None

    def slot_edges(self) -> list[Edge | None]:
        return [*self.edges, *[None if index is None else (self, index) for index in self.compiled.output_edges]]

    def backward(self, ap: Apply, terms: Terms, needed: tuple[bool, ...], taps: tuple[int, ...]) -> Sequence[Any]:
        compiled, seeded, cotangents = self.compiled, [], []
        stage = compiled.stage
        for index in sorted(terms):
            for term in terms[index]:
                seeded += [index]
                cotangents += [term]
        datas, edges = zip(*map(owned, cotangents)) if ap is record else (cotangents, None)
        request = (tuple(seeded), needed, taps, edges and tuple(map(bool, edges)))
        variant = compiled.variants.get(request) or compiled.variant(request)
        if variant is None:
            return ()
        if self.saved is None or (self.spent and not self.spent.isdisjoint(map(stage.parts.get, terms))):
            raise freed_error()
        following, take, give = variant
        arrays = take([*self.saved, *datas])
        edges = edges and tuple(take([*compiled.pick_saved(self.slot_edges()), *edges]))
        if TRACER.get() is not None:
            slots = [*arrays, *_outputs(following, arrays, edges, self.sizes)]
        else:
            slots = [*arrays, *(following.run(*arrays, sizes=self.sizes) if self.sizes else following.run(*arrays))]
        if edges is None:
            return give([*slots, None])
        # A stage that records nothing may still pass a cotangent on, with its edge.
        node = Closure(following, edges, slots, self.sizes)
        return [None if pair is None else new_var(pair) for pair in give([*zip(slots, node.slot_edges()), None])]

    def release(self, terms: Terms) -> None:
        stage = self.compiled.stage
        if not self.saved:
            return
        if stage.part_count > 1:
            self.spent = {stage.parts[index] for index in terms if index in stage.parts}.union(self.spent or ())
            if len(self.spent) < stage.part_count:
                return
        self.saved = None


def run_on_tape(
    compiled: CompiledStage, datas: Sequence[Any], edges: Sequence[Edge | None] | None, sizes: tuple[int, ...]
) -> list[Var]:
    """The results of a stage, under any number of `vmap`s. Without `edges`, no tape records it."""
    slots = [*datas, *_outputs(compiled, datas, edges, sizes)]
    slot_edges = [None] * len(slots) if edges is None else Closure(compiled, edges, slots, sizes).slot_edges()
    return [new_var((slots[slot], slot_edges[slot])) for slot in compiled.stage.results]


def _outputs(
    compiled: CompiledStage, datas: Sequence[Any], edges: Sequence[Edge | None] | None, sizes: tuple[int, ...]
) -> Sequence[Any]:
    """Lanes go to a batched copy of the stage, which is a closure on the tape outside."""
    batcher = TRACER.get()
    if not isinstance(batcher, Batcher):
        return compiled.run(*datas, sizes=sizes) if sizes else compiled.run(*datas)
    with batcher.outside():
        if not any(map(batcher.owns, datas)):
            return _outputs(compiled, datas, edges, sizes)
        outer, flags = zip(*[batcher.opened(new_var(x)) for x in zip(datas, edges or [None] * len(datas))])
        requires_grad = tuple(edges is not None and x.edge is not None for x in outer)
        batched = compiled.batched(flags, requires_grad, batcher.size, sizes)
        sizes = (*sizes, batcher.size) if batched.takes_size else ()
        results = run_on_tape(batched.compiled, [x.data for x in outer], edges and [x.edge for x in outer], sizes)
    return [Lane(batcher, var, flag) for var, flag in zip(results, batched.is_batched)]

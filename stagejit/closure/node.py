"""The autograd closure: one run of a stage as one node of the eager tape."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

from stagejit.closure.compiled_stage import CompiledStage
from stagejit.eager.tape import Edge, TapeNode, Terms, freed_error, new_var, next_order, record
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

    def slot_edges(self, slots: Sequence[int]) -> list[Edge | None]:
        edges, requires_grad = self.edges, self.compiled.stage.requires_grad
        inputs = len(edges)
        return [edges[s] if s < inputs else (self, s - inputs) if requires_grad[s] else None for s in slots]

    def backward(self, ap: Apply, terms: Terms, needed: tuple[bool, ...], taps: tuple[int, ...]) -> Sequence[Any]:
        stage, present = self.compiled.stage, sorted(terms)
        seeded = tuple([index for index in present for _ in terms[index]])
        cotangents: Sequence[Any] = list(chain.from_iterable(map(terms.__getitem__, present)))
        edges: Sequence[Edge | None] = ()
        if ap is record:
            cotangents, edges = zip(*cotangents)
        variant = self.compiled.variant((seeded, needed, taps, tuple(map(bool, edges)) if ap is record else None))
        if variant is None:
            return ()
        if self.saved is None or (self.spent and not self.spent.isdisjoint(map(stage.parts.get, present))):
            raise freed_error()
        following, take, gives = variant
        arrays = take([*self.saved, *cotangents])
        slots = [*arrays, *(following.run(*arrays, sizes=self.sizes) if self.sizes else following.run(*arrays))]
        gradients = [None if slot is None else slots[slot] for slot in gives]
        if ap is not record:
            return gradients
        edges = take([*self.slot_edges(stage.saved), *edges])
        # A stage that records nothing may still pass a cotangent on, with its edge.
        node = Closure(following, edges, slots, self.sizes)
        recorded = iter(map(new_var, zip(gradients, node.slot_edges([slot or 0 for slot in gives]))))
        return [None if slot is None else var for slot, var in zip(gives, recorded)]

    def release(self, terms: Terms) -> None:
        stage = self.compiled.stage
        if not self.saved:
            return
        if stage.part_count > 1:
            self.spent = {stage.parts[index] for index in terms if index in stage.parts}.union(self.spent or ())
            if len(self.spent) < stage.part_count:
                return
        self.saved = None

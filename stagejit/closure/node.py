"""The autograd closure: one run of a compiled stage, recorded as one node of the eager tape."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import compress, count
from operator import attrgetter
from typing import Any, NoReturn

from stagejit.closure.compiled_stage import CompiledStage, CompiledVariant
from stagejit.closure.pull_back import pull_back
from stagejit.eager.batcher import Lane
from stagejit.eager.interception import INTERCEPTOR
from stagejit.eager.tape import (
    Contents,
    Edge,
    MasksAtNode,
    TapeNode,
    Terms,
    Var,
    edge_of,
    freed_error,
    new_var,
    next_order,
    owned,
    record,
)
from stagejit.ir.primitive import Apply
from stagejit.ops.masking import Mask, Role
from stagejit.ops.tangent_masks import Tangent
from stagejit.stages.forward_stage import ForwardRequest
from stagejit.stages.stage import MaskRequest
from stagejit.stages.taylor import Series

_Pair = tuple[Any, Edge | None]  # the fields of a `Var`


class Closure(TapeNode):
    """Holds the values that one run of a stage saved.

    Its backward runs the next stage. In a recorded pass that run becomes a closure too, so any order is possible.
    Its forward runs a forward stage in the same way.
    """

    __slots__ = ("compiled", "feeding", "mask_paths", "saved", "sizes", "spent")

    # The next stage adds up the terms of a cotangent as it reads them, which saves a pass over memory. Each number of
    # terms needs its own variant of that stage, so the number is limited.
    most_terms = 3

    def __init__(
        self, compiled: CompiledStage, edges: Sequence[Edge | None], slots: Sequence[Any], sizes: tuple[int, ...]
    ) -> None:
        self.edges, self.order, self.sizes = edges, next_order(), sizes
        self.compiled, self.feeding, self.mask_paths = compiled, compiled.stage.feeding, compiled.stage.mask_paths
        self.saved: Sequence[Any] | None = compiled.pick_saved(slots)
        self.spent: set[Any] | None = None  # the independent parts of the stage that earlier passes have freed

    def slot_edges(self) -> list[Edge | None]:
        """The place on the tape of each input and then each output, or None where it doesn't require grad."""
        edges = [*self.edges]
        for index in self.compiled.output_edges:
            edges.append(None if index is None else (self, index))
        return edges

    def backward(
        self, ap: Apply, terms: Terms, needed: tuple[bool, ...], taps: tuple[int, ...], masks: Any = None
    ) -> Sequence[Any]:
        compiled, saved = self.compiled, self.saved
        if saved is None or (self.spent and not self.spent.isdisjoint(map(compiled.stage.parts.get, terms))):
            # As on the eager tape, this is an error only if the pass has a gradient to compute here.
            return pull_back(compiled, compiled.stage.saved, terms, needed, taps, _raise_freed, None, masks)
        if ap is not record:
            return pull_back(compiled, saved, terms, needed, taps, self._run_next, None, masks)
        # In a recorded pass each value is a pair of its data and its edge. Only the gradients need to become `Var`s.
        saved = [*zip(saved, compiled.pick_saved(self.slot_edges()))]
        owned_terms = {}
        for output in terms:
            owned_terms[output] = map(owned, terms[output])
        gradients = pull_back(compiled, saved, owned_terms, needed, taps, self._record_next, edge_of, masks)
        return [pair and new_var(pair) for pair in gradients]

    def mask_steps(self) -> Iterable[tuple[Role, Edge, Iterable[Edge | None]]]:
        for output, inputs in enumerate(self.mask_paths.inputs_reached):
            role = Role.READS if output in self.mask_paths.read_outputs else Role.PASSES
            yield role, (self, output), [self.edges[position] for position in inputs]

    def takes_mask(self, output: int) -> bool:
        return output not in self.mask_paths.dropping_outputs

    def masked_backward(
        self, ap: Apply, terms: Terms, needed: tuple[bool, ...], taps: tuple[int, ...], masks: MasksAtNode
    ) -> tuple[Sequence[Any], Sequence[Mask | None]]:
        """Masks go into the next stage and come out of it as boolean arrays."""
        wanted, read = (tuple(compress(count(), flags)) for flags in (masks.wanted, masks.read))
        request = MaskRequest(tuple(sorted(masks.given)), wanted, read)
        if not request.given and not request.wanted:
            return super().masked_backward(ap, terms, needed, taps, masks)
        arrays = [masks.given[output].spread(ap, terms[output][0].shape) for output in request.given]
        answers = self.backward(ap, terms, needed, taps, (request, map(owned, arrays) if ap is record else arrays))
        gradients = answers[: len(needed) + len(taps)]
        found = {position: Mask(x) for position, x in zip(wanted, answers[len(gradients) :]) if x is not None}
        return gradients, list(map(found.get, range(len(needed))))

    def has_forward_rule(self, is_differentiated: bool) -> bool:
        return True  # unless deriving the forward stage shows otherwise

    def edges_used(self, outputs: Collection[int]) -> Sequence[Edge | None]:
        return [edge if flag else None for edge, flag in zip(self.edges, self.compiled.inputs_used(outputs))]

    def forward(
        self, ap: Apply, series: Sequence[Series | None], wanted: Mapping[int, bool], order: int
    ) -> Iterable[tuple[int, Series | None]]:
        """Masks go into the forward stage and come out of it as boolean arrays."""
        compiled, is_recorded = self.compiled, ap is record
        terms = [(position, x) for position, each in enumerate(series) for x in each or () if x]
        request = ForwardRequest(
            order,
            tuple([(position, x.mask is not None) for position, x in terms]),
            tuple(sorted(wanted)),
            tuple(sorted(compress(wanted, wanted.values()))),
            tuple([getattr(x.value, "edge", None) is not None for _, x in terms]) if is_recorded else None,
        )
        if (variant := compiled.forward_variant(request)) is None:
            return ()
        if self.saved is None or (self.spent and not self.spent.isdisjoint(map(compiled.stage.parts.get, wanted))):
            raise freed_error()
        given = []
        for _, x in terms:
            given += [x.value, x.mask.spread(ap, x.shape)] if x.mask else [x.value]
        if is_recorded:
            inputs = variant.take([*zip(self.saved, compiled.pick_saved(self.slot_edges())), *map(owned, given)])
            answers = [x and new_var(x) for x in variant.give([*inputs, *self._record_next(variant, inputs), None])]
        else:
            inputs = variant.take([*self.saved, *given])
            answers = [*variant.give([*inputs, *self._run_next(variant, inputs), None])]
        found = [
            None if value is None else Tangent(value, None if mask is None else Mask(mask))
            for value, mask in zip(answers[::2], answers[1::2])
        ]
        starts = range(0, len(found), order)
        return [(index, found[at : at + order]) for index, at in zip(request.wanted, starts) if found[at]]

    def _run_next(self, variant: CompiledVariant, arrays: Sequence[Any]) -> Sequence[Any]:
        if self.sizes or INTERCEPTOR.get() is not None:
            return _outputs(variant.compiled, arrays, None, self.sizes)
        return variant.compiled.run(*arrays)

    def _record_next(self, variant: CompiledVariant, inputs: Sequence[_Pair]) -> Iterable[_Pair]:
        following, sizes = variant.compiled, self.sizes
        arrays, edges = zip(*inputs) if inputs else ((), ())
        outputs = _outputs(following, arrays, edges, sizes)
        node, pairs = Closure(following, edges, (*arrays, *outputs), sizes), []
        for output, index in zip(outputs, following.output_edges):
            pairs.append((output, None if index is None else (node, index)))
        return pairs

    def release(self, terms: Terms) -> None:
        """The saved values are dropped once backward passes have gone through every independent part of the stage."""
        stage = self.compiled.stage
        if not self.saved:
            return
        if stage.part_count > 1:
            self.spent = {stage.parts[index] for index in terms if index in stage.parts}.union(self.spent or ())
            if len(self.spent) < stage.part_count:
                return
        self.saved = None

    pass_cache = property(attrgetter("compiled.pass_cache"))

    def contents(self) -> Contents:
        if self.saved is None or self.spent:
            return (self.compiled, frozenset(self.spent or ()), self.saved is None), self.sizes, self.saved or ()
        return self.compiled, self.sizes, self.saved

    def restore(self, label: Any, settings: Any, held: Sequence[Any], edges: Sequence[Edge | None]) -> None:
        compiled, spent, is_freed = label if type(label) is tuple else (label, None, False)
        self.compiled, self.feeding, self.mask_paths = compiled, compiled.stage.feeding, compiled.stage.mask_paths
        self.sizes, self.saved, self.spent = settings, None if is_freed else held, spent and set(spent)


def _raise_freed(_variant: CompiledVariant, _inputs: Sequence[Any]) -> NoReturn:
    raise freed_error()


def run_on_tape(
    compiled: CompiledStage, datas: Sequence[Any], edges: Sequence[Edge | None] | None, sizes: tuple[int, ...]
) -> list[Var]:
    """Runs a stage, inside any number of `vmap`s, and gives its results. It is recorded only if `edges` are given."""
    slots = [*datas, *_outputs(compiled, datas, edges, sizes)]
    slot_edges = [None] * len(slots) if edges is None else Closure(compiled, edges, slots, sizes).slot_edges()
    return [new_var((slots[slot], slot_edges[slot])) for slot in compiled.stage.results]


def _outputs(
    compiled: CompiledStage, datas: Sequence[Any], edges: Sequence[Edge | None] | None, sizes: tuple[int, ...]
) -> Sequence[Any]:
    """All the outputs of a stage, the saved ones too.

    If `vmap` maps any input, a batched copy of the stage runs instead, as a closure on the tape outside that `vmap`.
    """
    interceptor = INTERCEPTOR.get()
    if interceptor is not None and (outputs := interceptor.inlined_stage(compiled.stage, datas, sizes)) is not None:
        return outputs
    if interceptor is None or (batcher := interceptor.batcher_of(datas)) is None:
        return compiled.run(*datas, sizes=sizes) if sizes else compiled.run(*datas)
    with batcher.outside():
        outer, flags = zip(*[batcher.outer_value(new_var(x)) for x in zip(datas, edges or [None] * len(datas))])
        requires_grad = tuple(edges is not None and x.edge is not None for x in outer)
        batched = compiled.batched(flags, requires_grad, batcher.size, sizes)
        sizes = (*sizes, batcher.size) if batched.takes_size else ()
        results = run_on_tape(batched.compiled, [x.data for x in outer], edges and [x.edge for x in outer], sizes)
    return [Lane(batcher, var, flag) for var, flag in zip(results, batched.is_batched)]

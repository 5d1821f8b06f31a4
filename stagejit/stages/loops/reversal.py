"""The derivative of a scan: a scan in the other direction, over the rows that the first one stacked.

Its body is derived from the first one's by the function that derives stages. It is a scan like any other, so every
order of derivative is again one loop. The masks of the cotangents (`ops/masking.py`) travel beside them, as booleans.
"""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from stagejit.ir.graph import Constant, Node, Value
from stagejit.ir.primitive import Apply
from stagejit.ir.types import BOOL, Type
from stagejit.ops.arithmetic import less
from stagejit.ops.masking import Mask
from stagejit.ops.shaping import broadcast, filled
from stagejit.stages.activity import backward_path, downstream
from stagejit.stages.derive import Derived, derive, keeping_masks
from stagejit.stages.loops.form import COUNT, FLAG_TYPE, LENGTH, Carry, Draft, Feed, Scan, once_per_body
from stagejit.stages.loops.saving import activity


class _Role(Enum):
    OPERAND = auto()
    RESULT = auto()
    COTANGENT = auto()
    MASK = auto()


class _Source(NamedTuple):
    """Names an operand of the reversed scan by what it is to the scan itself."""

    role: _Role
    position: int


class _Reversal(NamedTuple):
    scan: Scan
    operands: Sequence[Any]  # each is a `_Source`
    gradients: dict[int, int]  # by operand, the result that is its gradient
    masks: dict[int, int]


def _carried_cotangents(scan: Scan, is_active: Sequence[bool], active: set[Value], seeded: set[int]) -> list[int]:
    """The carries that have a cotangent in some iteration."""
    body, found = scan.body, set(seeded)
    while True:
        _, reached = backward_path(body, [body.outputs[position] for position in found], active)
        more = {position for position in range(scan.carries) if body.inputs[position] in reached} - found
        if not more:
            return [position for position in range(scan.carries) if position in found and is_active[position]]
        found |= more


class _Reverser:
    """Positions count the results of the scan. A carry's is also that of its operand."""

    def __init__(self, scan: Scan, needed: tuple[bool, ...], seeded: tuple[int, ...]) -> None:
        self.scan, self.needed, self.seeded, body = scan, needed, set(seeded), scan.body
        is_active = activity(scan, needed).inputs
        self.targets = list(compress(body.inputs, is_active))
        active = downstream(body, self.targets)
        self.carried = _carried_cotangents(scan, is_active, active, self.seeded)
        others = [position for position in seeded if position >= scan.carries]
        self.seeds = [position for position in (*self.carried, *others) if body.outputs[position] in active]
        self.first_stack = scan.carries + scan.sums

        stacked = list(enumerate(body.outputs))[self.first_stack :]
        self.known = {x: _Source(_Role.RESULT, at) for at, x in stacked if not isinstance(x, Constant)}
        self.known |= {x: _Source(_Role.OPERAND, at) for at, x in enumerate(body.inputs) if at >= scan.carries}

    def derived(self, masked: Sequence[int]) -> Derived:
        """Takes the known values, a cotangent for each seed, and a mask for each of the `masked` positions."""
        body = self.scan.body
        seeded = [body.outputs[position] for position in self.seeds]
        return derive(body, list(self.known), seeded, self.targets, seeded, [body.outputs[at] for at in masked])

    def is_sliced(self, source: _Source) -> bool:
        if source.role is _Role.OPERAND:
            return source.position < self.scan.carries + self.scan.sliced
        return source.position >= self.first_stack

    def with_settled_masks(self, given: set[int]) -> tuple[Derived, set[int]]:
        """A carry's mask that starts in one iteration goes into the next, so the masked positions are a fixed point.

        An absent cotangent is zeros with an empty mask, so that an infinite slope in the last iteration isn't used.
        That of a carry which the body overwrites is absent from all iterations but the last.
        """
        body, masked = self.scan.body, given | (set(self.carried) - self.seeded)
        while True:
            derived = self.derived(keeping_masks(body.outputs, self.seeds, masked))
            lasting = {position for position in self.carried if body.inputs[position] in derived.masks}
            if self.scan.repeats:
                lasting |= {position for position in self.carried if body.inputs[position] not in derived.gradients}
            if lasting <= masked:
                return derived, masked
            masked = masked | lasting

    def reversal(self, given: set[int]) -> _Reversal:
        scan, inputs = self.scan, self.scan.body.inputs
        (builder, gradients, masks), masked = self.with_settled_masks(given)
        masked_seeds = keeping_masks(scan.body.outputs, self.seeds, masked)
        sources = [*self.known.values(), *(_Source(_Role.COTANGENT, position) for position in self.seeds)]
        feeds = dict(zip([*sources, *(_Source(_Role.MASK, position) for position in masked_seeds)], builder.inputs))

        def mask_of(x: Value) -> Value:
            if x in masks:
                return masks[x].spread(builder, x.shape)
            return filled(builder, x in gradients, Type(BOOL, x.shape))

        draft, results = Draft(count=_Source(_Role.OPERAND, len(inputs))), list[_Source | None]()
        spread: list[Node] = []
        for position in self.carried:
            x = inputs[position]
            outputs = {_Role.COTANGENT: gradients.get(x) or filled(builder, 0, x)}
            if position in given or x in masks:
                outputs[_Role.MASK] = mask_of(x)
            elif mask := feeds.pop(_Source(_Role.MASK, position), None):  # one boolean will do for all the elements
                is_present = Value(FLAG_TYPE)
                spread.append(Node(broadcast, (is_present,), {"shape": x.shape}, (mask,)))
                draft.carries.append(
                    Carry(np.array(position in self.seeded), is_present, Constant(np.array(x in gradients)))
                )
                # An overwritten carry's first value has a gradient only if the loop doesn't run.
                is_unsure = scan.bound != LENGTH and x not in gradients
                results.append(_Source(_Role.MASK, position) if is_unsure else None)
            for role, output in outputs.items():
                source = _Source(role, position)
                draft.carries.append(Carry(source, feeds.pop(source, Value(output.type)), output))
                results.append(source if x in gradients or scan.bound != LENGTH else None)
        for source, value in feeds.items():
            (draft.sliced if self.is_sliced(source) else draft.fixed).append(Feed(source, value))

        _, sliced, fixed = scan.split_operands(range(len(inputs)))
        for positions, found in ((fixed, draft.sums), (sliced, draft.stacks)):
            for position in positions:
                if (x := inputs[position]) in gradients:
                    found += [gradients[x], *([mask_of(x)] if x in masks else [])]
                    results += [_Source(_Role.COTANGENT, position), *[_Source(_Role.MASK, position)] * (x in masks)]
        wanted = [(x, index) for index, x in enumerate(results) if x and self.needed[x.position]]
        return _Reversal(
            *draft.finish([*spread, *builder.nodes], scan._replace(reverse=not scan.reverse)),
            *({x.position: index for x, index in wanted if x.role is role} for role in (_Role.COTANGENT, _Role.MASK)),
        )


@once_per_body
def _reversal(scan: Scan, needed: tuple[bool, ...], seeded: tuple[int, ...], masked: tuple[int, ...]) -> _Reversal:
    return _Reverser(scan, needed, seeded).reversal(set(masked))


def reverse_scan(
    ap: Apply,
    scan: Scan,
    masks: Sequence[Mask | None],
    cotangents: Sequence[Any],
    outputs: Sequence[Any],
    operands: Sequence[Any],
    needed: tuple[bool, ...],
) -> tuple[list[Any], list[Mask | None]]:
    """The gradient by each operand, and its mask. The scan must have stacked the carries that its derivative reads."""
    is_active = activity(scan, needed).results
    seeded = tuple(at for at, cotangent in enumerate(cotangents) if cotangent is not None and is_active[at])
    reversal = _reversal(scan, needed, seeded, tuple(position for position in seeded if masks[position]))
    if not reversal.gradients:
        return [None] * len(needed), [None] * len(needed)
    types = scan.result_types

    def operand(source: Any) -> Any:
        if isinstance(source, np.ndarray):
            return source
        role, position = source
        if role in (_Role.OPERAND, _Role.RESULT):
            return (operands if role is _Role.OPERAND else outputs)[position]
        is_seeded, shape = position in seeded, types[position].shape
        if role is _Role.COTANGENT:
            return cotangents[position] if is_seeded else filled(ap, 0, types[position])
        mask = masks[position] if is_seeded else None
        return mask.spread(ap, shape) if mask else filled(ap, is_seeded, Type(BOOL, shape))

    results = reversal.scan.apply(ap, list(map(operand, reversal.operands)))
    gradients = {position: results[index] for position, index in reversal.gradients.items()}
    found = {position: Mask(results[index]) for position, index in reversal.masks.items()}
    if scan.bound == COUNT:  # a branch that isn't taken keeps the NaNs of its operands' histories out, as `where` does
        has_run = Mask(ap(less, 0, operands[-1]))
        found = {position: has_run for position in gradients if position >= scan.carries + scan.sliced} | found
    return list(map(gradients.get, range(len(needed)))), list(map(found.get, range(len(needed))))

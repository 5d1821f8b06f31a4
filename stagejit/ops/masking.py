"""Keeps a NaN in the branch that `where` didn't select out of the gradient.

The cotangent of that branch is zero, but a rule further back may multiply it by an infinity. So it travels with a
mask, made from `where`'s own condition, and each rule's result is cleared outside the mask. Clearing is itself a
`where`, which masks the next order. A NaN that was selected stays a NaN.

The rules of the eigenvalue routines read their mask, to learn which eigenpairs are used. So among the values that are
computed from their results, taking some of the elements starts a mask too. Elsewhere that would only cost time.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from stagejit.ir.primitive import Apply, Attrs, Family, Primitive, Rules
from stagejit.ir.types import BOOL, Shape, Type, broadcast_shapes
from stagejit.ops.arithmetic import and_, not_, or_, stop_gradient, where
from stagejit.ops.indexing import gather
from stagejit.ops.movement import slice_
from stagejit.ops.reductions import extreme_elements, max_, min_
from stagejit.ops.shaping import broadcast, filled, sum_, sum_to

_MOVEMENTS = (Family.VIEW, Family.ASSEMBLY, Family.GATHER, Family.SCATTER)
_MASKED_FAMILIES = (Family.ELEMENTWISE, Family.REDUCTION, *_MOVEMENTS)
_SELECTIONS = (slice_, gather, max_, min_)

_Value = TypeVar("_Value")


class Mask(NamedTuple):
    """The elements that a result depends on: those where `condition`, which broadcasts, equals `selects`."""

    condition: Any
    selects: bool = True

    def array(self, ap: Apply) -> Any:
        return self.condition if self.selects else ap(not_, self.condition)

    def cleared(self, ap: Apply, x: Any) -> Any:
        return ap(where, self.condition, x, 0) if self.selects else ap(where, self.condition, 0, x)


class RulesWithMask(Rules):
    """Rules that are also given the cotangent's `mask`, if it has one."""


def reads_its_mask(primitive: Primitive) -> bool:
    return isinstance(primitive.derivative, RulesWithMask)


def passes_masks(primitive: Primitive) -> bool:
    return primitive.family in _MASKED_FAMILIES


def takes_masks(primitive: Primitive) -> bool:
    return passes_masks(primitive) or reads_its_mask(primitive)


def selections(steps: Iterable[tuple[Primitive | None, _Value, Iterable[_Value]]]) -> set[_Value]:
    """The results that take some of a value's elements, where a mask can get back to a rule that reads it.

    Each step is a primitive, its result and its operands, in the order in which they ran.
    """
    reached: set[_Value] = set()
    found = set()
    for primitive, result, operands in steps:
        if primitive and (reads_its_mask(primitive) or (passes_masks(primitive) and not reached.isdisjoint(operands))):
            reached.add(result)
            if primitive in _SELECTIONS:
                found.add(result)
    return found


def union(ap: Apply, first: Mask | None, second: Mask | None) -> Mask | None:
    """The mask of a sum of two cotangents. None is all of the elements."""
    if first is None or second is None:
        return None
    if first.condition is second.condition:
        return first if first.selects == second.selects else None
    return Mask(ap(or_, first.array(ap), second.array(ap)))


def _intersection(ap: Apply, outer: Mask | None, own: Mask) -> Mask:
    if outer is None or (outer.condition is own.condition and outer.selects == own.selects):
        return own
    return Mask(ap(and_, outer.array(ap), own.array(ap)))


def _spread(ap: Apply, mask: Mask, shape: Shape) -> Any:
    return ap(broadcast, mask.array(ap), shape=shape)


def _fitted(ap: Apply, mask: Mask, result: Shape, operand: Shape) -> Mask:
    if broadcast_shapes(mask.condition.shape, operand) == operand:
        return mask
    return Mask(sum_to(ap, _spread(ap, mask, result), operand))


def operand_masks(
    ap: Apply,
    primitive: Primitive,
    mask: Mask | None,
    shape: Shape,
    operands: Sequence[Any],
    wanted: Sequence[bool],
    attrs: Attrs,
    is_selection: bool,
) -> Sequence[Mask | None]:
    """The masks of the `wanted` operands, from that of a result of `shape`. Other arguments are a rule's.

    `is_selection` is whether the result is one of the `selections`, which start a mask.
    """
    if primitive.family is Family.ELEMENTWISE:
        masks = [mask] * len(operands)
        for position in (1, 2) if primitive is where else ():
            masks[position] = _intersection(ap, mask, Mask(operands[0], position == 1)) if wanted[position] else None
        return [_fitted(ap, x, shape, y.shape) if x and flag else None for x, y, flag in zip(masks, operands, wanted)]
    if not (mask or is_selection) or not passes_masks(primitive) or not any(wanted):
        return [None] * len(operands)
    # A mask goes back through a movement just as a cotangent does.
    derivative = (sum_ if primitive.family is Family.REDUCTION else primitive).derivative
    assert derivative is not None
    types = [Type(BOOL, x.shape) if x.dtype.kind == "f" else x for x in operands]
    selected = _spread(ap, mask, shape) if mask else filled(ap, True, Type(BOOL, shape))
    moved = derivative.pull_back(ap, [selected], [None], types, wanted, attrs)
    if is_selection and primitive.family is Family.REDUCTION:
        x = ap(stop_gradient, operands[0])
        moved = [ap(and_, moved[0], extreme_elements(ap, ap(primitive, x, **attrs), x, **attrs))]
    return [None if x is None else Mask(x) for x in moved]


def _may_spoil_zeros(primitive: Primitive, needed: tuple[bool, ...]) -> bool:
    """Whether its rules compute with saved values, element by element."""
    if primitive is where or primitive.family not in (Family.ELEMENTWISE, Family.REDUCTION):
        return False
    assert primitive.derivative is not None
    reads_output, reads = primitive.derivative.reads(needed)
    return reads_output or any(reads)


def masked_pull_back(
    ap: Apply,
    primitive: Primitive,
    mask: Mask | None,
    cotangents: Sequence[Any],
    outputs: Sequence[Any],
    operands: Sequence[Any],
    needed: Sequence[bool],
    attrs: Attrs,
) -> Sequence[Any]:
    """As `Derivative.pull_back`, for a cotangent that is zero outside `mask`."""
    derivative = primitive.derivative
    assert derivative is not None
    if reads_its_mask(primitive):
        return derivative.pull_back(ap, cotangents, outputs, operands, needed, {**attrs, "mask": mask})
    if mask is None or not _may_spoil_zeros(primitive, tuple(needed)):
        return derivative.pull_back(ap, cotangents, outputs, operands, needed, attrs)
    assert isinstance(derivative, Rules)
    if primitive.family is Family.REDUCTION:
        (mask,) = operand_masks(ap, primitive, mask, cotangents[0].shape, operands, needed, attrs, False)
        assert mask is not None
    gradients = []
    for rule, operand, flag in zip(derivative.rules, operands, needed):
        gradient = rule(ap, cotangents[0], outputs[0], *operands, **attrs) if rule and flag else None
        gradients.append(None if gradient is None else sum_to(ap, mask.cleared(ap, gradient), operand.shape))
    return gradients

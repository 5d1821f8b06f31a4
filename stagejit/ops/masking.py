"""Keeps a NaN in the branch that `where` didn't select out of the gradient.

The cotangent of that branch is zero, but a rule further back may multiply it by an infinity or a NaN. So the cotangent
travels with a *mask*, made from `where`'s condition, and each rule's result is set to zero outside the mask. That is
itself done by a `where`, which masks the next order. A NaN that was selected stays a NaN. A mask passes through
elementwise operations, reductions and movements, and ends at anything else, such as a matrix product.

The rules of the eigenvalue routines *read* their masks, to learn which eigenpairs are used. So among the values that
are computed from their results, an operation that takes some of the elements, a *selection*, starts a mask too.
Elsewhere that would only cost time.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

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

    def spread(self, ap: Apply, shape: Shape) -> Any:
        """An array of `shape` that is true inside the mask."""
        array = self.array(ap)
        return array if array.shape == shape else ap(broadcast, array, shape=shape)

    def cleared(self, ap: Apply, x: Any) -> Any:
        """`x` inside the mask, and zero outside it."""
        return ap(where, self.condition, x, 0) if self.selects else ap(where, self.condition, 0, x)


class RulesWithMasks(Rules):
    """Rules that are also given `masks`, which has the mask of each result's cotangent, or None."""


class CarriesMasks(ABC):
    """The derivative of a node that holds a graph. Masks go through it as they would through that graph."""

    @abstractmethod
    def reads(self, needed: tuple[bool, ...], attrs: Attrs) -> tuple[bool, tuple[bool, ...]]: ...

    @abstractmethod
    def starts_masks(self, attrs: Attrs) -> bool:
        """Whether its operands' cotangents may get masks even if its own have none."""

    @abstractmethod
    def masked_pull_back(
        self,
        ap: Apply,
        masks: Sequence[Mask | None],
        cotangents: Sequence[Any],
        outputs: Sequence[Any],
        operands: Sequence[Any],
        needed: Sequence[bool],
        attrs: Attrs,
    ) -> tuple[Sequence[Any], Sequence[Mask | None]]:
        """The gradient by each operand, and its mask."""

    def pull_back(
        self,
        ap: Apply,
        cotangents: Sequence[Any],
        outputs: Sequence[Any],
        operands: Sequence[Any],
        needed: Sequence[bool],
        attrs: Attrs,
    ) -> Sequence[Any]:
        return self.masked_pull_back(ap, [None] * len(cotangents), cotangents, outputs, operands, needed, attrs)[0]


class Role(enum.Enum):
    """What an operation does with the mask of its result's cotangent."""

    DROPS = enum.auto()
    PASSES = enum.auto()  # on to its operands
    SELECTS = enum.auto()  # passes it on, and narrows it if a rule further back will read it
    READS = enum.auto()
    CARRIES = enum.auto()  # through the graph that it holds


@cache
def role_of(primitive: Primitive) -> Role:
    if isinstance(primitive.derivative, RulesWithMasks):
        return Role.READS
    if isinstance(primitive.derivative, CarriesMasks):
        return Role.CARRIES
    if primitive.family not in _MASKED_FAMILIES or primitive.has_several_results:
        return Role.DROPS
    return Role.SELECTS if primitive in _SELECTIONS else Role.PASSES


def passes_masks(primitive: Primitive) -> bool:
    return role_of(primitive) in (Role.PASSES, Role.SELECTS)


def starts_masks(primitive: Primitive, attrs: Attrs) -> bool:
    """Whether its operands' cotangents get masks even if its own has none."""
    if role_of(primitive) is Role.CARRIES:
        return cast(CarriesMasks, primitive.derivative).starts_masks(attrs)
    return primitive is where


def leading_to_readers(
    steps: Iterable[tuple[Role, _Value, Iterable[_Value]]], known: Iterable[_Value] = ()
) -> set[_Value]:
    """The values from which a mask can get back to a rule that reads it, given that it can from those `known`.

    Each step is an operation's role, its result and its operands, in the order in which they ran.
    """
    found = set(known)
    for role, result, operands in steps:
        if role is Role.READS or (role is not Role.DROPS and not found.isdisjoint(operands)):
            found.add(result)
    return found


def union(ap: Apply, first: Mask | None, second: Mask | None) -> Mask | None:
    """The mask of a sum of two cotangents. None is all of the elements."""
    if first is None or second is None:
        return None
    if first.condition is second.condition:
        return first if first.selects == second.selects else None
    return Mask(ap(or_, first.array(ap), second.array(ap)))


def intersection(ap: Apply, outer: Mask | None, own: Mask) -> Mask:
    if outer is None or (outer.condition is own.condition and outer.selects == own.selects):
        return own
    return Mask(ap(and_, outer.array(ap), own.array(ap)))


def _fitted(ap: Apply, mask: Mask, result: Shape, operand: Shape) -> Mask:
    if broadcast_shapes(mask.condition.shape, operand) == operand:
        return mask
    return Mask(sum_to(ap, mask.spread(ap, result), operand))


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
    """The masks of the `wanted` operands' cotangents, from the `mask` of a result of `shape`.

    `is_selection` says that the operation is a selection from which a mask can reach a rule that reads it.
    """
    if not passes_masks(primitive):
        return [None] * len(operands)
    if primitive.family is Family.ELEMENTWISE:
        masks = [mask] * len(operands)
        for position in (1, 2) if primitive is where else ():
            masks[position] = intersection(ap, mask, Mask(operands[0], position == 1)) if wanted[position] else None
        return [_fitted(ap, x, shape, y.shape) if x and flag else None for x, y, flag in zip(masks, operands, wanted)]
    if not (mask or is_selection) or not any(wanted):
        return [None] * len(operands)
    # A mask goes back through a movement just as a cotangent does.
    derivative = (sum_ if primitive.family is Family.REDUCTION else primitive).derivative
    assert derivative is not None
    types = [Type(BOOL, x.shape) if x.dtype.kind == "f" else x for x in operands]
    selected = mask.spread(ap, shape) if mask else filled(ap, True, Type(BOOL, shape))
    moved = derivative.pull_back(ap, [selected], [None], types, wanted, attrs)
    if is_selection and primitive.family is Family.REDUCTION:
        x = ap(stop_gradient, operands[0])
        moved = [ap(and_, moved[0], extreme_elements(ap, ap(primitive, x, **attrs), x, **attrs))]
    return [None if x is None else Mask(x) for x in moved]


def _may_spoil_zeros(primitive: Primitive, needed: tuple[bool, ...]) -> bool:
    """Whether its rules compute with saved values element by element, and so may turn a zero into a NaN."""
    if primitive is where or primitive.family not in (Family.ELEMENTWISE, Family.REDUCTION):
        return False
    assert primitive.derivative is not None
    reads_output, reads = primitive.derivative.reads(needed, {})
    return reads_output or any(reads)


def masked_pull_back(
    ap: Apply,
    primitive: Primitive,
    masks: Sequence[Mask | None],
    cotangents: Sequence[Any],
    outputs: Sequence[Any],
    operands: Sequence[Any],
    needed: Sequence[bool],
    attrs: Attrs,
) -> Sequence[Any]:
    """As `Derivative.pull_back`, for cotangents that are zero outside their `masks`."""
    derivative = primitive.derivative
    assert derivative is not None
    if role_of(primitive) is Role.READS:
        return derivative.pull_back(ap, cotangents, outputs, operands, needed, {**attrs, "masks": masks})
    mask = masks[0] if passes_masks(primitive) else None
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

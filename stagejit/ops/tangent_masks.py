"""Keeps an infinite slope from turning the zeros that a selection left in a tangent into NaN.

This mirrors the masks of cotangents (`ops/masking.py`). In `sqrt(maximum(x, 0))` at a negative `x`, a backward pass
meets the infinite slope first, and `maximum` then discards it. A forward pass gets the zero first, and would divide it
by zero. So a tangent travels with a mask of the elements that were selected, and a product is set to zero outside it.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from stagejit.ir.graph import Constant
from stagejit.ir.primitive import Apply, Attrs, Family, Primitive
from stagejit.ir.types import BOOL, Type
from stagejit.ops.arithmetic import where
from stagejit.ops.masking import Mask, intersection, passes_masks, union
from stagejit.ops.shaping import broadcast, filled


class Tangent:
    """A tangent that is zero outside its mask. A mask of None covers every element."""

    __slots__ = ("dtype", "mask", "shape", "value")

    def __init__(self, value: Any, mask: Mask | None = None) -> None:
        self.value, self.mask, self.dtype, self.shape = value, mask, value.dtype, value.shape


def as_tangent(x: Any) -> Tangent | None:
    """A rule's result as a `Tangent`. It isn't one already if the rule used only the tangent's shape or its zeros."""
    return x if x is None or type(x) is Tangent else Tangent(x)


def starts_tangent_masks(primitive: Primitive) -> bool:
    """Whether its forward rule may select among the elements of tangents that have no masks."""
    return primitive.selects or primitive.family is Family.CALL


def is_zero(x: Any) -> bool:
    """Whether an operand is the number 0, as a Python number, an array or a constant of a graph."""
    x = x.array if isinstance(x, Constant) else x
    return (isinstance(x, int | float) or (type(x) is np.ndarray and not x.shape)) and bool(x == 0)


class MaskCarrier:
    """An `Apply` for forward rules, whose operands may be `Tangent`s. What is computed from one is a `Tangent` too."""

    def __init__(self, ap: Apply) -> None:
        self._ap = ap
        self._zeros: list[Any] = []  # the arrays of zeros that the rule has made, to stand for absent tangents

    def __call__(self, primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
        ap = self._ap
        tangents = [x for x in operands if type(x) is Tangent]
        if not tangents:
            result = ap(primitive, *operands, **attrs)
            if primitive is broadcast and is_zero(operands[0]):
                self._zeros.append(result)
            return result
        result = ap(primitive, *[x.value if type(x) is Tangent else x for x in operands], **attrs)
        if primitive.has_several_results:
            return tuple([Tangent(x) if x.dtype.kind == "f" else x for x in result])
        if result.dtype.kind != "f":
            return result
        if primitive is where:
            return Tangent(result, self._selected(*operands))
        masks = [x.mask for x in tangents if x.mask]
        if not masks or not passes_masks(primitive):
            return Tangent(result)
        if primitive.is_linear:
            return Tangent(result, self._moved(primitive, operands, attrs))
        if any(type(x) is Tangent and x.mask and at not in primitive.linear_in for at, x in enumerate(operands)):
            return Tangent(result)
        mask = reduce(partial(intersection, ap), masks)
        is_scaled_by_number = any(isinstance(x, int | float) for x in operands)  # a rule's numbers are finite
        return Tangent(result if is_scaled_by_number else mask.cleared(ap, result), mask)

    def _is_absent(self, x: Any) -> bool:
        return is_zero(x) or any(x is zeros for zeros in self._zeros)

    def _selected(self, condition: Any, x: Any, y: Any) -> Mask | None:
        """The mask of `where(condition, x, y)`."""
        branches = [(_mask_of(x), True), (_mask_of(y), False)]
        branches = [branch for branch, operand in zip(branches, (x, y)) if not self._is_absent(operand)]
        if len(branches) == 2 and branches[0][0] is branches[1][0]:
            return branches[0][0]
        masks: list[Mask | None] = [intersection(self._ap, mask, Mask(condition, side)) for mask, side in branches]
        return reduce(partial(union, self._ap), masks)

    def _moved(self, primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Mask | None:
        """The mask of a linear primitive's result, which moves and combines masks just as it does elements."""
        ap = self._ap
        if primitive.family is Family.ELEMENTWISE or primitive is broadcast:
            return reduce(partial(union, ap), [_mask_of(x) for x in operands if not self._is_absent(x)])

        def selected(x: Any) -> Any:
            if x.dtype.kind != "f":
                return x
            mask = _mask_of(x)
            return mask.spread(ap, x.shape) if mask else filled(ap, not self._is_absent(x), Type(BOOL, x.shape))

        return Mask(ap(primitive, *map(selected, operands), **attrs))


def _mask_of(x: Any) -> Mask | None:
    return x.mask if type(x) is Tangent else None

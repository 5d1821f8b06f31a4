"""Scalar bodies written as plain NumPy code, which can therefore be a primitive's evaluation too."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from stagejit.ir.primitive import PRIMITIVES, Family, with_typed_numbers
from stagejit.ir.scalar import BodyBuilder, Scalar
from stagejit.modes import errstate

_MIRRORED: dict[np.ufunc, np.ufunc] = {np.greater: np.less, np.greater_equal: np.less_equal}


class _Element(NDArrayOperatorsMixin):
    """Stands for an array. A ufunc emits the body of the primitive that it evaluates."""

    def __init__(self, builder: BodyBuilder, scalar: Scalar) -> None:
        self.builder, self.scalar, self.dtype = builder, scalar, scalar.dtype

    def _emit(self, function: Any, operands: Sequence[Any]) -> "_Element":
        primitive = next(x for x in PRIMITIVES.values() if x.family is Family.ELEMENTWISE and x.evaluate is function)
        dtype = next(x.dtype for x in reversed(operands) if type(x) is _Element)
        scalars = [x.scalar if type(x) is _Element else self.builder.literal(x, dtype) for x in operands]
        return _Element(self.builder, primitive.body(self.builder, *scalars))

    def __array_ufunc__(self, ufunc: np.ufunc, _method: str, *operands: Any) -> "_Element":
        return self._emit(_MIRRORED[ufunc], operands[::-1]) if ufunc in _MIRRORED else self._emit(ufunc, operands)

    def __array_function__(self, function: Any, _types: Any, operands: Any, _kwargs: Any) -> "_Element":
        return self._emit(function, operands)


def body_of(formula: Callable[..., Any]) -> Callable[..., Scalar]:
    """`formula` may use `np.where` and the ufuncs of primitives, on its operands and Python numbers."""
    return lambda b, *operands, **attrs: formula(*[_Element(b, x) for x in operands], **attrs).scalar


def evaluation_of(formula: Callable[..., Any]) -> Callable[..., Any]:
    def evaluate(*operands: Any, **attrs: Any) -> Any:
        with errstate(all="ignore"):  # a formula computes the branches that it doesn't select as well
            return formula(*with_typed_numbers(operands), **attrs)

    return evaluate


def polynomial(x: Any, coefficients: Sequence[Any]) -> Any:
    """The constant term comes first."""
    total = float(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + float(coefficient)
    return total

"""Follows which of the arrays that a `Function`'s forward computes have no derivative by its inputs.

The forward runs under `no_grad`, so the tape has no record of that. Each operation reports here instead, and its
result is a constant if all of its operands are. An array that is made without such a report, as by a compiled
function, counts as depending on the inputs.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from stagejit.ir.primitive import Primitive, Rules
from stagejit.ops.elementwise import flat


def _is_piecewise_constant(primitive: Primitive) -> bool:
    derivative = primitive.derivative
    return isinstance(derivative, Rules) and 0 < derivative.rules.count(flat) == len(derivative.rules)


class Constants:
    """A set of arrays or traced values, by identity. It keeps none alive, since a forward may be a long loop."""

    def __init__(self) -> None:
        self._references: dict[int, weakref.ref[Any]] = {}

    def add(self, data: Any) -> None:
        self._references[id(data)] = weakref.ref(data)

    def __contains__(self, data: Any) -> bool:
        reference = self._references.get(id(data))
        return data.dtype.kind != "f" or (reference is not None and reference() is data)

    def note(self, primitive: Primitive, operands: Iterable[Any], result: Any) -> None:
        """Reports one operation. `operands` has only the tensors' data, since numbers and ndarrays are constants."""
        if type(result) is not tuple and (all(map(self.__contains__, operands)) or _is_piecewise_constant(primitive)):
            self.add(result)


CONSTANTS: ContextVar[Constants | None] = ContextVar("constants", default=None)


def noted_copy(original: Any, copy: Any) -> Any:
    """Returns `copy`, after marking it as a constant if `original` is one."""
    if (constants := CONSTANTS.get()) is not None and original in constants:
        constants.add(copy)
    return copy

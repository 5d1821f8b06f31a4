"""Hooks that see each operation of an eager run, to record its result or to change it."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stagejit.eager.context import SEARCHING
from stagejit.errors import user_line
from stagejit.ir.primitive import Family, Primitive, Rules
from stagejit.ops.arithmetic import overwrite, stop_gradient
from stagejit.ops.elementwise import flat

# A hook takes a primitive, its operands and its result, and returns the result that the run goes on with.
Hook = Callable[[Primitive, Sequence[Any], Any], Any]


def _floats(values: Any) -> list[np.ndarray]:
    values = values if isinstance(values, tuple) else (values,)
    return [x for x in values if isinstance(x, np.ndarray) and x.dtype.kind == "f"]


class StoppedValues:
    """Keeps the values whose gradient is stopped fixed between runs, so that finite differences see them as constants.

    `remember` is the hook for the first run, and `held()` gives the hook for each shifted one. The inside of a
    `Function` runs on a private tape that no hook sees, so a value that is stopped there is not kept fixed. Nor is
    one within a solver's search, which may take another number of steps in each run.
    """

    def __init__(self) -> None:
        self._values: list[np.ndarray] = []

    def remember(self, primitive: Primitive, operands: Sequence[Any], result: Any) -> Any:
        if (primitive is stop_gradient or primitive is overwrite) and not SEARCHING.get():
            self._values.append(operands[0])
        return result

    def held(self) -> Hook:
        values = iter(self._values)

        def hold(primitive: Primitive, operands: Sequence[Any], result: Any) -> Any:
            if SEARCHING.get():
                return result
            if primitive is overwrite:  # the new data has the old tensor's gradient, so it shifts as that tensor does
                return np.asarray(result + (operands[0] - next(values)))
            return next(values) if primitive is stop_gradient else result

        return hold


class Decisions:
    """A checksum of the result of every comparison and step function. Runs on two sides of a kink differ in it."""

    def __init__(self) -> None:
        self.digest = 0

    def __call__(self, primitive: Primitive, operands: Sequence[Any], result: Any) -> Any:
        is_step = isinstance(primitive.derivative, Rules) and primitive.derivative.rules[0] is flat
        if isinstance(result, np.ndarray) and (is_step or result.dtype.kind != "f"):
            self.digest = zlib.crc32(result.tobytes(), self.digest)
        return result


class Jitter:
    """Adds a random relative error to each operation, which shows how far rounding can move a result."""

    def __init__(self, error: float, rng: np.random.Generator) -> None:
        self._error, self._rng = error, rng

    def __call__(self, primitive: Primitive, operands: Sequence[Any], result: Any) -> Any:
        if primitive.family is Family.CALL:
            return tuple(map(self._with_error, result))
        rounds = primitive.family in (Family.ELEMENTWISE, Family.CONTRACTION) and primitive.cost
        return self._with_error(result) if rounds else result

    def _with_error(self, x: np.ndarray) -> np.ndarray:
        if x.dtype.kind != "f":
            return x
        # A `Function` may answer in float32 whatever it is given.
        error = max(self._error, float(np.finfo(x.dtype).eps)) * self._rng.standard_normal(x.shape)
        # Small whole numbers are left alone, since they may be counts or indices.
        return np.where((x == np.rint(x)) & (abs(x) < 2**24), x, x * (1 + error)).astype(x.dtype)


class FirstNan:
    """Finds the first operation that makes a NaN out of numbers."""

    def __init__(self) -> None:
        self.found: str | None = None

    def __call__(self, primitive: Primitive, operands: Sequence[Any], result: Any) -> Any:
        if self.found is None and _has_nan(result) and not _has_nan(tuple(operands)):
            self.found = f"{primitive.name}, reached from {user_line()}"
        return result


def _has_nan(values: Any) -> bool:
    return any(np.isnan(x).any() for x in _floats(values))

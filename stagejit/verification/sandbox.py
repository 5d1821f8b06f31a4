"""Eager runs that touch no outside tensor, and whose operations can be watched or altered."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stagejit.eager.function_call import FunctionCall
from stagejit.eager.handle import read
from stagejit.eager.interception import Interceptor, Rewindable
from stagejit.eager.tensor import Tensor
from stagejit.errors import user_line
from stagejit.ir.interpreter import evaluate
from stagejit.ir.primitive import Family, Primitive, Rules
from stagejit.ir.types import FLOAT64, Shape
from stagejit.ops.arithmetic import overwrite, stop_gradient
from stagejit.ops.elementwise import flat
from stagejit.verification.draws import Draws

FLOAT32 = np.dtype(np.float32)

# Takes a primitive, its operands and its result, and gives the result to go on with.
Hook = Callable[[Primitive, Sequence[Any], Any], Any]


def widened(value: Any) -> Any:
    return value.astype(FLOAT64) if isinstance(value, np.ndarray) and value.dtype == FLOAT32 else value


class Sandbox(Interceptor):
    """Takes a tracer's place, but computes each operation at once with NumPy, on the ordinary tape.

    As in a trace, a nested compiled function runs its Python, and an outside tensor has a stand-in.
    With `wide`, float32 becomes float64 throughout.
    """

    in_compiled_function = True
    inlines_functions = False  # so the reference doesn't share the tracer's handling of a backward
    retains_graphs = True  # a compiled step's loss can be differentiated even after its own `backward()`

    def __init__(self, *hooks: Hook, draws: Draws, wide: bool = False) -> None:
        super().__init__()
        self.hooks, self.wide, self._draws = hooks, wide, draws
        self.stand_ins: dict[Tensor, Tensor] = {}

    def __call__(self, primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
        if self.wide and primitive.family is not Family.OPAQUE:
            operands = tuple(map(widened, operands))
            attrs = {key: FLOAT64 if isinstance(x, np.dtype) and x == FLOAT32 else x for key, x in attrs.items()}
        result = evaluate(primitive, *operands, **attrs)
        for hook in self.hooks:
            result = hook(primitive, operands, result)
        return result

    def proxy(self, tensor: Tensor) -> Tensor:
        if tensor not in self.stand_ins:
            with self.outside():
                data, edge = read(tensor)
            self.stand_ins[tensor] = Tensor(widened(data) if self.wide else data, requires_grad=edge is not None)
        return self.stand_ins[tensor]

    def apply_function(self, call: FunctionCall) -> Any:
        return call.run_opaque(self)

    def host_input(
        self,
        function: Callable[..., np.ndarray],
        arguments: tuple[Any, ...],
        shape: Shape,
        generator: Rewindable | None = None,
    ) -> Any:
        self._draws.watch([] if generator is None else [generator])
        with self.outside():
            array = function(*arguments)
        array = array if generator is None else self._draws.held(array, self.wide)
        return widened(array) if self.wide else array


def _floats(values: Any) -> list[np.ndarray]:
    values = values if isinstance(values, tuple) else (values,)
    return [x for x in values if isinstance(x, np.ndarray) and x.dtype.kind == "f"]


class StoppedValues:
    """Holds each stopped value at what it was in the run that `remember` saw.

    The inside of a `Function` runs on a private tape that no hook sees, so a stop there is never held.
    """

    def __init__(self) -> None:
        self._values: list[np.ndarray] = []

    def remember(self, primitive: Primitive, operands: Sequence[Any], result: Any) -> Any:
        if primitive is stop_gradient or primitive is overwrite:
            self._values.append(operands[0])
        return result

    def held(self) -> Hook:
        values = iter(self._values)

        def hold(primitive: Primitive, operands: Sequence[Any], result: Any) -> Any:
            if primitive is overwrite:  # its value is stopped, but it moves with the tensor that it replaced
                return np.asarray(result + (operands[0] - next(values)))
            return next(values) if primitive is stop_gradient else result

        return hold


class Decisions:
    """A digest of every comparison and step function. It changes when a run crosses a kink."""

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
        if primitive.family is Family.OPAQUE:
            return tuple(map(self._shaken, result))
        rounds = primitive.family in (Family.ELEMENTWISE, Family.CONTRACTION) and primitive.cost
        return self._shaken(result) if rounds else result

    def _shaken(self, x: np.ndarray) -> np.ndarray:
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

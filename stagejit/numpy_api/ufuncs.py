"""Elementwise functions, with NumPy's own promotion."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from stagejit.devices import HOST
from stagejit.eager.dynamic import Dynamic, current
from stagejit.eager.handle import read_in_mode
from stagejit.eager.placement import device_name, placed_like
from stagejit.eager.tape import Var, owned, record
from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor, converted, number_as, operand, wrap
from stagejit.errors import UnsupportedError
from stagejit.ir.primitive import PRIMITIVES, Family, Primitive
from stagejit.ir.types import BOOL, DTYPES, FLOAT64, supported
from stagejit.modes import errstate
from stagejit.numpy_api.arguments import array_operand
from stagejit.numpy_api.registry import implements
from stagejit.ops import arithmetic as ops
from stagejit.ops import transcendental
from stagejit.ops.cusp import VALUE, cusp, gate_of
from stagejit.ops.shaping import sum_to

_LARGEST_UNROLLED_POWER = 6  # repeated multiplication stays within 4 ulp
_UINT64 = np.dtype(np.uint64)


def _weak_kind(value: Any) -> type | None:
    kind = type(value.value) if type(value) is Dynamic else type(value)
    return kind if kind is float or kind is int else None


def weak_operand(value: Any) -> Any:
    """Like `operand`, but a Python number stays one. It is *weak*, in that it takes the other operand's precision."""
    kind = type(value)
    if kind is Tensor:
        return read_in_mode(value)
    return value if _weak_kind(value) else array_operand(value)


def as_dtype(value: Any, dtype: np.dtype) -> Any:
    return number_as(value, dtype) if _weak_kind(value) else converted(value, dtype)


def promoted(values: Sequence[Any]) -> list[Any]:
    """Weak operands, converted to their common dtype."""
    dtype = supported(np.result_type(*[current(x) if _weak_kind(x) else x.dtype for x in values]))
    return [as_dtype(x, dtype) for x in values]


@cache
def loop_dtypes(ufunc: np.ufunc, *given: Any) -> tuple[np.dtype, ...]:
    """The dtypes to which `ufunc` converts its operands. Each of `given` is a dtype, or the type of a Python number."""
    dtypes = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))[: ufunc.nin]
    if not DTYPES.issuperset(dtypes):
        names = " and ".join(np.dtype(each).name for each in given)
        raise UnsupportedError(f"{ufunc.__name__} of {names} is not supported; convert with .astype first")
    return dtypes


def given_dtype(value: Any) -> Any:
    """The dtype of a weak operand, or its type if it is a Python number, as `loop_dtypes` expects."""
    return _weak_kind(value) or value.dtype


def _common(ufunc: np.ufunc, x: Any, y: Any) -> np.dtype:
    return loop_dtypes(ufunc, _weak_kind(x) or x.dtype, _weak_kind(y) or y.dtype)[0]


def _define(ufunc: np.ufunc, compute: Callable[..., Any]) -> None:
    def unary(x: Any) -> Tensor:
        x = operand(x)
        return wrap(compute(converted(x, loop_dtypes(ufunc, x.dtype)[0])))

    def binary(x: Any, y: Any) -> Tensor:
        x, y = weak_operand(x), weak_operand(y)
        dtype = _common(ufunc, x, y)
        return wrap(compute(as_dtype(x, dtype), as_dtype(y, dtype)))

    IMPLEMENTATIONS[ufunc] = unary if ufunc.nin == 1 else binary


def composed(ufunc: np.ufunc) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Implements `ufunc` by a function of tensors, which get the dtypes that NumPy would convert them to."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*inputs: Any) -> Any:
            values = [weak_operand(x) for x in inputs]
            dtypes = loop_dtypes(ufunc, *map(given_dtype, values))
            return function(*tensors_of([as_dtype(x, dtype) for x, dtype in zip(values, dtypes)]))

        IMPLEMENTATIONS[ufunc] = call
        return function

    return register


def tensors_of(values: Sequence[Any]) -> list[Any]:
    """Converts weak operands to tensors, apart from Python numbers. An ndarray is moved to the device of the others."""
    like = max((x for x in values if type(x) is Var), key=lambda x: device_name(x) != HOST, default=None)
    placed = [placed_like(owned(x), like) if like and type(x) is np.ndarray and x.shape else x for x in values]
    return [x if _weak_kind(x) else wrap(x) for x in placed]


def where(condition: Any, x: Any, y: Any) -> Tensor:
    branches = promoted([weak_operand(x), weak_operand(y)])
    return wrap(record(ops.where, converted(operand(condition), BOOL), *branches))


def applied(primitive: Primitive, *tensors: Any, **attrs: Any) -> Any:
    return wrap(record(primitive, *map(operand, tensors), **attrs))


def with_cusp(length: Tensor, *sides: Any) -> Tensor:
    """Gives a norm-like `length` the derivatives that `ops/cusp.py` defines where all of its `sides` are 0."""
    value = operand(length)
    if not value.edge or (type(value.data) is np.ndarray and value.data.all()):
        return length
    gate = gate_of(record, value)
    for side in sides:
        if isinstance(side, Tensor) and side.requires_grad:
            value = record(ops.add, value, sum_to(record, record(cusp, gate, operand(side), order=VALUE), value.shape))
    return wrap(value)


for _primitive in PRIMITIVES.values():
    if _primitive.family is Family.ELEMENTWISE and isinstance(_primitive.evaluate, np.ufunc):
        _define(_primitive.evaluate, partial(record, _primitive))

_define(np.positive, partial(record, ops.copy))
_define(np.conjugate, partial(record, ops.copy))
_define(np.fabs, partial(record, ops.abs_))
_define(np.square, partial(record, ops.integer_power, exponent=2))
_define(np.deg2rad, lambda x: record(ops.mul, x, np.pi / 180))
_define(np.rad2deg, lambda x: record(ops.mul, x, 180 / np.pi))
_define(np.radians, lambda x: record(ops.mul, x, np.pi / 180))
_define(np.degrees, lambda x: record(ops.mul, x, 180 / np.pi))
_define(np.isnan, lambda x: record(ops.not_equal, x, x))
composed(np.isinf)(lambda x: abs(x) == np.inf)
composed(np.isfinite)(lambda x: abs(x) < np.inf)
composed(np.hypot)(lambda x, y: with_cusp(applied(transcendental.hypot, x, y), x, y))
composed(np.divmod)(divmod)
composed(np.fmax)(lambda x, y: np.maximum(where(x != x, y, x), where(y != y, x, y)))
composed(np.fmin)(lambda x, y: np.minimum(where(x != x, y, x), where(y != y, x, y)))
composed(np.heaviside)(lambda x, at_zero: where(x == 0, at_zero, np.maximum(np.sign(x), 0)))
IMPLEMENTATIONS[np.logical_not] = lambda x: wrap(record(ops.not_, converted(operand(x), BOOL)))


def _logical(primitive: Primitive, x: Any, y: Any) -> Tensor:
    return wrap(record(primitive, converted(operand(x), BOOL), converted(operand(y), BOOL)))


IMPLEMENTATIONS[np.logical_and] = partial(_logical, ops.and_)
IMPLEMENTATIONS[np.logical_or] = partial(_logical, ops.or_)
IMPLEMENTATIONS[np.logical_xor] = partial(_logical, ops.xor)


@composed(np.logaddexp2)
def _logaddexp2(x: Tensor, y: Tensor) -> Tensor:
    shift = np.maximum(x.detach(), y.detach())  # scaling first would round away a small difference
    scaled = [applied(transcendental.gap, each, shift) * math.log(2) for each in (x, y)]
    return shift + np.logaddexp(*scaled) / math.log(2)


def is_beyond(number: Any, other: Any) -> bool:
    """Whether `number` is a Python int that the integer dtype of `other` can't hold."""
    if type(number) is not int or _weak_kind(other) or other.dtype.kind not in "iu":
        return False
    limits = np.iinfo(other.dtype)
    return not limits.min <= number <= limits.max


def _compare_mixed_signs(primitive: Primitive, x: Any, y: Any) -> Any:
    """Compares uint64 with a signed integer. No dtype holds both, but a negative value is less than any uint64."""
    signed, if_negative = (x, primitive.evaluate(-1, 0)) if x.dtype.kind == "i" else (y, primitive.evaluate(0, -1))
    unsigned = record(primitive, converted(x, _UINT64), converted(y, _UINT64))
    return record(ops.where, record(ops.less, signed, 0), np.array(if_negative), unsigned)


def _compare(primitive: Primitive, swap: bool, x: Any, y: Any) -> Tensor:
    """NumPy compares integers exactly, even where their common dtype would round or overflow."""
    x, y = (weak_operand(y), weak_operand(x)) if swap else (weak_operand(x), weak_operand(y))
    if is_beyond(x, y):
        return IMPLEMENTATIONS[np.full_like](wrap(y), primitive.evaluate(x, 0), BOOL)
    if is_beyond(y, x):
        return IMPLEMENTATIONS[np.full_like](wrap(x), primitive.evaluate(0, y), BOOL)
    dtypes = getattr(x, "dtype", None), getattr(y, "dtype", None)
    if any(each is not None and each.kind == "i" for each in dtypes) and _UINT64 in dtypes:
        return wrap(_compare_mixed_signs(primitive, x, y))
    dtype = _common(np.equal, x, y)
    return wrap(record(primitive, as_dtype(x, dtype), as_dtype(y, dtype)))


for _comparison in (ops.equal, ops.not_equal, ops.less, ops.less_equal):
    IMPLEMENTATIONS[_comparison.evaluate] = partial(_compare, _comparison, False)
IMPLEMENTATIONS[np.greater] = partial(_compare, ops.less, True)
IMPLEMENTATIONS[np.greater_equal] = partial(_compare, ops.less_equal, True)


@implements(np.power)
def _power(x: Any, y: Any) -> Tensor:
    if type(y) is Dynamic and isinstance(y, int):  # the graph depends on an integer exponent's value
        y = y.fixed()
    x, y = weak_operand(x), weak_operand(y)
    dtype = _common(np.power, x, y)
    x = as_dtype(x, dtype)
    number = y.item() if isinstance(y, np.ndarray) and not y.shape else y
    if type(number) in (int, float, bool):
        if number == 0.5:
            return wrap(record(transcendental.sqrt, x))
        if abs(number) <= _LARGEST_UNROLLED_POWER and number == int(number):
            if number >= 0:
                return wrap(record(ops.integer_power, x, exponent=int(number)))
            if dtype.kind != "f":
                raise ValueError("Integers to negative integer powers are not allowed.")
            if number >= -2:
                return wrap(record(ops.integer_power, record(ops.div, 1, x), exponent=-int(number)))
    return wrap(record(transcendental.power, x, as_dtype(y, dtype)))


@implements(np.float_power)
def _float_power(x: Any, y: Any) -> Tensor:
    base = as_dtype(weak_operand(x), FLOAT64)
    return _power(wrap(base) if type(base) is Var else base, y)


@composed(np.reciprocal)
def _reciprocal(x: Tensor) -> Tensor:
    if x.dtype.kind == "f":
        return 1 / x
    with errstate(all="ignore"):
        of_zero = np.reciprocal(np.zeros((), x.dtype))  # an infinity cast to an integer, which varies by processor
    return where(x == 0, of_zero, where(abs(x) == 1, x, 0))

"""Arithmetic, comparisons and elementary functions, with PyTorch's promotion."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import scipy.special
import torch

from stagejit import special
from stagejit.eager.dynamic import Dynamic, current
from stagejit.eager.tensor import Tensor
from stagejit.interop.torch.operators.table import (
    DTYPES,
    TORCH_DTYPES,
    cast,
    full,
    lowers,
    require,
    with_flat_slope,
    with_value,
)
from stagejit.ir.types import BOOL, Type


def pointwise(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function as a lowering. It takes no `out`, and its tensors are first cast to the result's dtype."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def lowering(out: Type, first: Any, *others: Any, **kwargs: Any) -> Any:
            rest = [cast(x, out.dtype) if isinstance(x, Tensor) else x for x in others]
            return function(cast(first, out.dtype), *rest, **kwargs)

        lowers(names)(lowering)
        return function

    return register


def scaled(x: Any, factor: Any) -> Any:
    return x if type(factor) is not Dynamic and factor == 1 else x * factor


def _copysign(x: Any, y: Any) -> Any:
    size = abs(with_flat_slope(x)) * y**0  # as in PyTorch, the derivatives by `y` are zero, not absent
    return np.where(np.signbit(y), -size, size)


_UNARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in "abs sqrt exp exp2 expm1 log log2 log10 log1p".split()},  # noqa: SIM905
    **{name: getattr(np, name) for name in "sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh".split()},  # noqa: SIM905
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "deg2rad", "rad2deg", "bitwise_not")},
    "round": np.round,
    "round.decimals": lambda x, decimals: np.round(x, int(decimals)),
    "angle": lambda x: with_value(np.floor(x), np.where(x < 0, math.pi, np.where(x != x, x, 0))),
    "neg": np.negative,
    "frac": lambda x: x - np.trunc(x),
    "sign sgn": lambda x: np.sign(np.where(x != x, 0, x)),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": special.expit,
    "erf": special.erf,
    "erfc": special.erfc,
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, scipy.special.gammaln(x)),
    "digamma": special.digamma,
}
_BINARY: dict[str, Callable[..., Any]] = {
    "mul.Tensor mul.Scalar": operator.mul,
    "div.Tensor div.Scalar": operator.truediv,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "atan2": np.arctan2,
    "hypot": np.hypot,
    "copysign.Tensor copysign.Scalar": lambda x, y: _copysign(x, cast(y, x.dtype)),
    "logaddexp": np.logaddexp,
    "fmax": lambda x, y: np.where((x >= y) | (y != y), x, y),
    "fmin": lambda x, y: np.where((x <= y) | (y != y), x, y),
    "bitwise_and.Tensor bitwise_and.Scalar": operator.and_,
    "bitwise_or.Tensor bitwise_or.Scalar": operator.or_,
    "bitwise_xor.Tensor bitwise_xor.Scalar": operator.xor,
    "add.Tensor add.Scalar": lambda x, y, alpha=1: x + scaled(y, alpha),
    "sub.Tensor sub.Scalar": lambda x, y, alpha=1: x - scaled(y, alpha),
    "rsub.Tensor rsub.Scalar": lambda x, y, alpha=1: y - scaled(x, alpha),
    "addcmul": lambda x, y, z, value=1: x + scaled(y, value) * z,
    "addcdiv": lambda x, y, z, value=1: x + scaled(y, value) / z,
    "lerp.Tensor lerp.Scalar": lambda x, y, t: np.where(abs(t) < 0.5, x + t * (y - x), y - (y - x) * (1 - t)),
}
for _names, _function in (_UNARY | _BINARY).items():
    pointwise(_names)(_function)


def _divisor(x: Tensor, y: Any) -> Any:
    """PyTorch raises when an integer is divided by zero. A stage can't, so it takes only divisors known to be safe."""
    require(x.dtype.kind == "f" or (not isinstance(y, Tensor) and y != 0), "division by a tensor of integers")
    return y


pointwise("remainder.Tensor remainder.Scalar")(lambda x, y: x % _divisor(x, y))
pointwise("fmod.Tensor fmod.Scalar")(lambda x, y: np.fmod(x, _divisor(x, y)))


@pointwise("div.Tensor_mode div.Scalar_mode floor_divide")
def _divide(x: Any, y: Any, rounding_mode: str | None = "floor") -> Any:
    if rounding_mode is None:
        return x / y
    if rounding_mode == "floor":
        return x // _divisor(x, y)
    if x.dtype.kind != "f":
        return (x - np.fmod(x, _divisor(x, y))) // y
    return with_value(np.trunc(x + y), np.trunc(x / y))  # the gradients are zero even where `y` is


@pointwise("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(x: Any, y: Any) -> Any:
    require(x.dtype.kind == "f" or type(y) is int, "a power of integers")
    if type(y) is float and y == -0.5:
        return 1 / np.sqrt(x)
    if type(y) in (int, float) and y > 0 and y % 1 == 0:
        return with_flat_slope(x) ** y  # in PyTorch, a polynomial's high derivatives are zero, not absent
    return x ** (cast(y, x.dtype) if type(y) is Dynamic else y)


@pointwise("clamp clamp.Tensor clamp_min clamp_min.Tensor")
def clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    """The gradient passes at the bounds themselves, and not at a NaN."""
    if isinstance(low, Tensor) and high is not None:  # where the bounds meet, an element below them feeds neither
        low = np.where(low == high, low.detach(), low)
    bounds = [(bound, kept) for bound, kept in ((low, operator.ge), (high, operator.le)) if bound is not None]
    result = x
    for bound, kept in bounds:
        result = np.where(kept(result, bound), result, bound)
    if x.dtype.kind != "f":
        return result
    is_nan = reduce(operator.or_, [np.isnan(cast(y, x.dtype)) for y, _ in bounds if type(y) is not int], np.isnan(x))
    return np.where(is_nan, math.nan, result)


pointwise("clamp_max clamp_max.Tensor")(lambda x, high: clamp(x, None, high))


@pointwise("nan_to_num")
def _nan_to_num(x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    require(x.dtype.kind == "f", "an integer tensor")
    most = float(np.finfo(x.dtype).max)
    infinite = np.where(x > 0, cast(most if posinf is None else posinf, x.dtype), -most if neginf is None else neginf)
    return np.where(np.isfinite(x), x, np.where(x != x, nan or 0, infinite))


def _comparison(compare: Callable[..., Any]) -> Callable[..., Any]:
    def lowering(out: Type, *operands: Any) -> Any:
        samples = [
            torch.empty([1] * bool(x.ndim), dtype=TORCH_DTYPES[x.dtype]) if isinstance(x, Tensor) else current(x)
            for x in operands
        ]
        return compare(*[cast(x, DTYPES[torch.result_type(*samples)]) for x in operands])

    return lowering


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    lowers(f"{_name}.Tensor {_name}.Scalar")(_comparison(getattr(operator, _name)))
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not", "isnan", "isinf", "signbit"):
    lowers(_name)(lambda out, *operands, name=_name: getattr(np, name)(*operands))


@lowers("where.self")
def _where(out: Type, condition: Any, x: Any, y: Any) -> Any:
    return np.where(cast(condition, BOOL), cast(x, out.dtype), cast(y, out.dtype))


@lowers("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(out: Type, x: Any, mask: Any, value: Any) -> Any:
    return _where(out, mask, value, x)


@lowers("clone _to_copy lift_fresh lift_fresh_copy")
def _copy(out: Type, x: Any, **_placement: Any) -> Any:
    return cast(x, out.dtype)


@lowers("copy fill.Scalar fill.Tensor zero")
def _overwritten(out: Type, old: Any, new: Any = 0, non_blocking: bool = False) -> Any:
    """As in PyTorch, the old value gets a gradient of zero."""
    return np.where(True, full(new, out), old) if old.requires_grad else full(new, out)

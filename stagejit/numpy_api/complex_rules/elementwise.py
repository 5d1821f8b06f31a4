"""Elementwise functions of complex numbers.

Each formula is smooth wherever the function is, since its derivatives are taken as it is written. So a sign or a
branch is chosen from values that have no gradient, and never by `abs`. The inverse functions follow Kahan, "Branch
Cuts for Complex Elementary Functions" (1987), in which the sign of a zero picks the side of a cut.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stagejit.eager.complex_tensor import is_complex, joined, parts_of
from stagejit.eager.dynamic import Dynamic
from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor, as_supported_array, number_as, wrap
from stagejit.modes import errstate
from stagejit.numpy_api.arguments import floating, stored
from stagejit.numpy_api.complex_rules.table import (
    RULES,
    as_operand,
    as_they_are,
    common_part_dtype,
    complex_tensors,
    patched,
    rule,
)
from stagejit.numpy_api.registry import implements
from stagejit.numpy_api.ufuncs import applied
from stagejit.ops.transcendental import hypot

_LARGEST_MULTIPLIED_POWER = 100  # as in NumPy


class Parts(NamedTuple):
    """A complex value while a formula works on it. Each part is a tensor, an ndarray or a NumPy scalar."""

    re: Any
    im: Any


def _real_operand(x: Any, dtype: np.dtype) -> Any:
    if isinstance(x, Tensor):
        return x if x.dtype == dtype else x.astype(dtype)
    if type(x) is Dynamic:
        return wrap(number_as(x, dtype))
    return as_supported_array(x).astype(dtype, copy=False) if isinstance(x, np.ndarray) else dtype.type(x)


def split(*values: Any) -> list[Parts]:
    """The parts of each value, in their common dtype."""
    operands = list(map(as_operand, values))
    dtype = common_part_dtype(operands)
    return [Parts(*[_real_operand(p, dtype) for p in (parts_of(x) if is_complex(x) else (x, 0))]) for x in operands]


def _formula(*ufuncs: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function of `Parts`, which gives `Parts` or a real tensor."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*inputs: Any) -> Any:
            result = function(*split(*inputs))
            return joined(*result) if type(result) is Parts else result

        RULES.update(dict.fromkeys(ufuncs, call))
        return function

    return register


def _stopped(x: Any) -> Any:
    return x.detach() if isinstance(x, Tensor) else x


def _sign_of(x: Any) -> Any:
    """1 or -1, even for a zero."""
    return np.copysign(1, _stopped(x))


def _chosen(condition: Any, x: Parts, y: Parts) -> Parts:
    return Parts(np.where(condition, x.re, y.re), np.where(condition, x.im, y.im))


def _length(z: Parts) -> Any:
    """`abs(z)`, for a formula that has no derivative at zero anyway."""
    return applied(hypot, *z) if isinstance(z.re, Tensor) or isinstance(z.im, Tensor) else np.hypot(*z)


def _swapped(z: Parts) -> Parts:
    """`1j * conj(z)`, which turns a hyperbolic function into the circular one, and back."""
    return Parts(z.im, z.re)


def _is_zero(z: Parts) -> Any:
    return (z.re == 0) & (z.im == 0)


_formula(np.add)(lambda x, y: Parts(x.re + y.re, x.im + y.im))
_formula(np.subtract)(lambda x, y: Parts(x.re - y.re, x.im - y.im))
_formula(np.negative)(lambda z: Parts(-z.re, -z.im))
_formula(np.positive)(lambda z: z)
_formula(np.conjugate)(lambda z: Parts(z.re, -z.im))
_formula(np.absolute)(lambda z: np.hypot(*z))
_formula(np.rint)(lambda z: Parts(*map(np.rint, z)))
_formula(np.equal)(lambda x, y: (x.re == y.re) & (x.im == y.im))
_formula(np.not_equal)(lambda x, y: (x.re != y.re) | (x.im != y.im))
_formula(np.isnan)(lambda z: np.isnan(z.re) | np.isnan(z.im))
_formula(np.isinf)(lambda z: np.isinf(z.re) | np.isinf(z.im))
_formula(np.isfinite)(lambda z: np.isfinite(z.re) & np.isfinite(z.im))
_formula(np.isreal)(lambda z: z.im == 0)
_formula(np.iscomplex)(lambda z: z.im != 0)
_formula(np.logical_not)(_is_zero)
_formula(np.logical_and)(lambda x, y: ~(_is_zero(x) | _is_zero(y)))
_formula(np.logical_or)(lambda x, y: ~(_is_zero(x) & _is_zero(y)))
_formula(np.logical_xor)(lambda x, y: _is_zero(x) ^ _is_zero(y))


@_formula(np.multiply)
def _product(x: Parts, y: Parts) -> Parts:
    return Parts(x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re)


@_formula(np.square)
def _square(z: Parts) -> Parts:
    return Parts((z.re - z.im) * (z.re + z.im), 2 * z.re * z.im)


def _quotient(x: Parts, y: Parts) -> Parts:
    """Smith's method, which never squares the divisor, and so can't overflow where the result doesn't."""
    is_steep = abs(_stopped(y.re)) < abs(_stopped(y.im))
    large, small = _chosen(is_steep, _swapped(y), y)
    ratio = small / np.where(large == 0, 1, large)
    u, v = np.where(is_steep, ratio, 1), np.where(is_steep, 1, ratio)
    divisor = large + small * ratio
    return Parts((x.re * u + x.im * v) / divisor, (x.im * u - x.re * v) / divisor)


@rule(np.divide)
def _divide(x: Any, y: Any) -> Tensor:
    top, bottom = split(x, y := as_operand(y))
    return joined(*_quotient(top, bottom)) if is_complex(y) else joined(top.re / bottom.re, top.im / bottom.re)


@_formula(np.reciprocal)
def _reciprocal(z: Parts) -> Parts:
    return _quotient(Parts(1, 0), z)


@_formula(np.sign)
def _sign(z: Parts) -> Parts:
    is_zero = _is_zero(z)
    length = _length(Parts(np.where(is_zero, 1, z.re), z.im))
    return Parts(*[np.where(is_zero, 0, part / length) for part in z])


@_formula(np.exp)
def _exp(z: Parts) -> Parts:
    length = np.exp(z.re)
    return Parts(length * np.cos(z.im), length * np.sin(z.im))


@_formula(np.expm1)
def _expm1(z: Parts) -> Parts:
    return Parts(np.expm1(z.re) * np.cos(z.im) - 2 * np.sin(z.im / 2) ** 2, np.exp(z.re) * np.sin(z.im))


@_formula(np.log)
def _log(z: Parts) -> Parts:
    return Parts(np.log(_length(z)), np.arctan2(z.im, z.re))


_formula(np.exp2)(lambda z: _exp(Parts(*[part * math.log(2) for part in z])))
_formula(np.log2)(lambda z: Parts(*[part / math.log(2) for part in _log(z)]))
_formula(np.log10)(lambda z: Parts(*[part / math.log(10) for part in _log(z)]))
_formula(np.log1p)(lambda z: _log(Parts(z.re + 1, z.im)))


@_formula(np.sqrt)
def _sqrt(z: Parts) -> Parts:
    """The larger part comes from a sum with no cancellation, and the other from `2 * re * im == z.im`."""
    side, half_plane = _sign_of(z.re), _sign_of(z.im)
    large = np.sqrt(_length(z) / 2 + side * z.re / 2)
    small = z.im / (2 * large + (large == 0))
    return _chosen(side > 0, Parts(large, small), Parts(half_plane * small, half_plane * large))


_formula(np.sin)(lambda z: Parts(np.sin(z.re) * np.cosh(z.im), np.cos(z.re) * np.sinh(z.im)))
_formula(np.cos)(lambda z: Parts(np.cos(z.re) * np.cosh(z.im), -np.sin(z.re) * np.sinh(z.im)))
_formula(np.sinh)(lambda z: Parts(np.sinh(z.re) * np.cos(z.im), np.cosh(z.re) * np.sin(z.im)))
_formula(np.cosh)(lambda z: Parts(np.cosh(z.re) * np.cos(z.im), np.sinh(z.re) * np.sin(z.im)))


@_formula(np.tanh)
def _tanh(z: Parts) -> Parts:
    slope, sine, cosine = np.tanh(z.re), np.sin(z.im), np.cos(z.im)
    decay = np.exp(-2 * _sign_of(z.re) * z.re)
    divisor = cosine**2 + (slope * sine) ** 2
    return Parts(slope / divisor, sine * cosine * (4 * decay / (1 + decay) ** 2) / divisor)


@_formula(np.arcsin)
def _arcsin(z: Parts) -> Parts:
    below, above = _sqrt(Parts(1 - z.re, -z.im)), _sqrt(Parts(1 + z.re, z.im))
    cosine = below.re * above.re - below.im * above.im
    return Parts(np.arctan2(z.re, cosine), np.arcsinh(below.re * above.im - below.im * above.re))


@_formula(np.arccos)
def _arccos(z: Parts) -> Parts:
    below, above = _sqrt(Parts(1 - z.re, -z.im)), _sqrt(Parts(1 + z.re, z.im))
    return Parts(2 * np.arctan2(below.re, above.re), np.arcsinh(above.re * below.im - above.im * below.re))


@_formula(np.arccosh)
def _arccosh(z: Parts) -> Parts:
    below, above = _sqrt(Parts(z.re - 1, z.im)), _sqrt(Parts(z.re + 1, z.im))
    return Parts(np.arcsinh(below.re * above.re + below.im * above.im), 2 * np.arctan2(below.im, above.re))


@_formula(np.arctanh)
def _arctanh(z: Parts) -> Parts:
    side = _sign_of(z.re)  # the function is odd, and `log1p` is accurate for a positive argument
    length = side * np.log1p(4 * side * z.re / ((1 - side * z.re) ** 2 + z.im**2))
    return Parts(length / 4, np.arctan2(2 * z.im, (1 - z.re) * (1 + z.re) - z.im**2) / 2)


for _ufunc, _twin in ((np.tan, _tanh), (np.arcsinh, _arcsin), (np.arctan, _arctanh)):
    _formula(_ufunc)(partial(lambda twin, z: _swapped(twin(_swapped(z))), _twin))


def _integer_power(z: Parts, exponents: np.ndarray) -> Parts:
    """By repeated squaring, which is smooth at zero too."""
    result, left = None, abs(exponents)
    one = Parts(z.re**0, z.im * 0)
    while left.any():
        if (is_odd := left % 2 == 1).any():
            factor = z if is_odd.all() else _chosen(is_odd, z, one)
            result = factor if result is None else _product(result, factor)
        left = left // 2
        z = _square(z) if left.any() else z
    result = Parts(*[np.broadcast_arrays(part, exponents)[0] for part in result or one])
    if (is_negative := exponents < 0).any():
        return _chosen(is_negative, _reciprocal(_chosen(is_negative, result, one)), result)
    return result


@rule(np.power)
def _power(x: Any, y: Any) -> Tensor:
    z, w = split(x, y.fixed() if type(y) is Dynamic else y)  # the formula depends on the exponent
    if not isinstance(w.re, Tensor) and not np.any(w.im):
        if np.all((abs(w.re) <= _LARGEST_MULTIPLIED_POWER) & (w.re == np.rint(w.re))):
            return joined(*_integer_power(z, np.asarray(w.re, int)))
        if not np.ndim(w.re) and w.re == 0.5:
            return joined(*_sqrt(z))
    # At a base of zero the logarithm makes every derivative NaN, and only the value is put right.
    with errstate(divide="ignore", invalid="ignore"):
        result = _exp(_product(w, _log(z)))
    is_one, is_zero = _is_zero(z) & _is_zero(w), _is_zero(z) & (w.re > 0)
    return joined(patched(patched(result.re, is_zero, 0), is_one, 1), patched(result.im, is_zero | is_one, 0))


rule(np.float_power)(lambda x, y: _power(complex_tensors(x, np.zeros(()), y)[0], y))


@implements(np.angle)
@rule(np.angle)
def _angle(z: Any, deg: bool = False) -> Tensor:
    """As in PyTorch, the gradient at zero is zero."""
    (parts,) = split(z if is_complex(z) else floating(z))
    steady = _chosen(_is_zero(parts), Parts(_sign_of(parts.re), _stopped(parts.im)), parts)
    radians = np.arctan2(steady.im, steady.re)
    return radians * (180 / math.pi) if deg else radians


@rule(np.round, np.around)
def _round(a: Any, decimals: int = 0, out: Any = None) -> Tensor:
    return stored(joined(*[np.round(part, decimals) for part in split(a)[0]]), out)


@rule(np.nan_to_num)
def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    parts = [IMPLEMENTATIONS[np.nan_to_num](part, copy, nan, posinf, neginf) for part in x._parts]
    return joined(*parts) if copy else x


@rule(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Any:
    a, b = complex_tensors(a, b)
    with errstate(invalid="ignore"):
        close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


rule(np.allclose)(lambda *args, **kwargs: bool(_isclose(*args, **kwargs).all()))
rule(np.real)(lambda val: val.real)
rule(np.imag)(lambda val: val.imag)
rule(np.iscomplexobj)(lambda x: True)
rule(np.isrealobj)(lambda x: False)
as_they_are(np.array_equal)

"""Integrals of a function that is given by its samples."""

from typing import Any

import numpy as np
import scipy.integrate
from numpy.lib.array_utils import normalize_axis_index

import stagejit.numpy
from stagejit.eager.complex_tensor import is_complex
from stagejit.numpy_api.arguments import any_tensor, floating, holds_tensor, real_array
from stagejit.numpy_api.on_data import tensors_in


def _samples_and_steps(y: Any, x: Any, dx: Any, axis: int) -> tuple[Any, Any]:
    """`y` as a tensor, and the steps between its samples, with `axis` last. A constant step stays a scalar."""
    y = any_tensor(y, next(tensors_in([y, x, dx])))
    y = y if is_complex(y) else floating(y)
    y = np.moveaxis(y, normalize_axis_index(axis, y.ndim), -1)
    if y.shape[-1] == 0:
        raise ValueError("At least one point is required along `axis`.")
    if x is None:
        return y, dx
    x = real_array(x)
    if x.ndim not in (1, y.ndim):
        raise ValueError("If given, shape of x must be 1-D or the same as y.")
    x = x if x.ndim == 1 else np.moveaxis(x, axis, -1)
    if x.shape[-1] != y.shape[-1]:
        raise ValueError("If given, length of x along axis must be the same as y.")
    return y, np.diff(x)


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    """The integral along `axis` by the trapezoidal rule."""
    if not holds_tensor([y, x, dx]):
        return scipy.integrate.trapezoid(y, x, dx, axis)
    return stagejit.numpy.trapezoid(y, x, dx, axis)


def cumulative_trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None) -> Any:
    """The trapezoidal integral up to each sample. With `initial=0`, the first sample has one too."""
    if not holds_tensor([y, x, dx]):
        return scipy.integrate.cumulative_trapezoid(y, x, dx, axis, initial)
    if initial is not None and initial != 0:
        raise ValueError("`initial` must be `None` or `0`.")
    y, steps = _samples_and_steps(y, x, dx, axis)
    areas = steps * (y[..., 1:] + y[..., :-1]) / 2
    return np.moveaxis(np.cumulative_sum(areas, axis=-1, include_initial=initial is not None), -1, axis)


def _ratio(numerator: Any, denominator: Any) -> Any:
    """The quotient, or 0 where samples coincide and make the denominator 0, as in SciPy."""
    is_zero = denominator == 0
    return numerator / (denominator + is_zero) * ~is_zero


def _parabolas(y: Any, steps: Any) -> Any:
    """The area under a parabola through each three samples, of which there is an odd number."""
    left, middle, right = y[..., :-2:2], y[..., 1:-1:2], y[..., 2::2]
    if getattr(steps, "ndim", 0) == 0:
        return (left + 4 * middle + right).sum(-1) * steps / 3
    a, b = steps[..., ::2], steps[..., 1::2]
    weighted = left * (2 - _ratio(b, a)) + middle * _ratio((a + b) ** 2, a * b) + right * (2 - _ratio(a, b))
    return ((a + b) / 6 * weighted).sum(-1)


def _last_interval(y: Any, steps: Any) -> Any:
    """The area of the last interval, under the parabola through the last three samples."""
    if getattr(steps, "ndim", 0) == 0:
        return steps * (5 * y[..., -1] + 8 * y[..., -2] - y[..., -3]) / 12
    a, b = steps[..., -2], steps[..., -1]
    weighted = y[..., -1] * _ratio(2 * b + 3 * a, a + b) + y[..., -2] * _ratio(b + 3 * a, a)
    return b / 6 * (weighted - y[..., -3] * _ratio(b**2, a * (a + b)))


def simpson(y: Any, x: Any = None, *, dx: Any = 1.0, axis: int = -1) -> Any:
    """The integral along `axis` by Simpson's rule, for any number of samples and any spacing."""
    if not holds_tensor([y, x, dx]):
        return scipy.integrate.simpson(y, x=x, dx=dx, axis=axis)
    if x is None and not isinstance(dx, int | float) and np.ndim(dx := real_array(dx)):
        raise ValueError("dx must be a scalar; give uneven samples' positions as x")
    y, steps = _samples_and_steps(y, x, dx, axis)
    if y.shape[-1] <= 2:
        return (steps * (y[..., 1:] + y[..., :-1]) / 2).sum(-1)
    if y.shape[-1] % 2 == 1:
        return _parabolas(y, steps)
    return _parabolas(y[..., :-1], steps if x is None else steps[..., :-1]) + _last_interval(y, steps)

"""NumPy's elementwise functions that are not ufuncs."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from stagejit.eager.tensor import Tensor, operand
from stagejit.ir.types import BOOL
from stagejit.modes import errstate
from stagejit.numpy_api.arguments import stored
from stagejit.numpy_api.registry import implements
from stagejit.numpy_api.ufuncs import applied, is_beyond, promoted, tensors_of, weak_operand, where
from stagejit.ops.transcendental import sinc


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Tensor:
    """As in PyTorch, the gradient passes at the bounds themselves."""
    if (min is not None or max is not None) and (a_min is not None or a_max is not None):
        raise ValueError("the bounds of clip are either a_min and a_max, or min and max")
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    result = a if isinstance(a, Tensor) else Tensor(a)
    for bound, beyond in ((low, np.less), (high, np.greater)):
        if bound is not None and not (is_beyond(bound, result) and beyond(bound, 0)):
            result = where(beyond(result, bound) | np.not_equal(bound, bound), bound, result)
    return stored(result.copy() if result is a else result, out)


@implements(np.sinc)
def _sinc(x: Tensor) -> Tensor:
    return applied(sinc, x * np.pi, order=0)


@implements(np.round, np.around)
def _round(a: Any, decimals: int = 0, out: Any = None) -> Tensor:
    a, decimals = a if isinstance(a, Tensor) else Tensor(a), operator.index(decimals)
    scale = 10.0 ** abs(decimals)
    if decimals >= 0 and a.dtype.kind in "iu":
        result = a.copy()
    elif decimals >= 0:
        result = np.rint(a * scale) / scale if decimals else np.rint(a)
    else:
        result = (np.rint(a / scale) * scale).astype(a.dtype, copy=False)
    return stored(result, out)


@implements(np.nan_to_num)
def _nan_to_num(x: Tensor, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    result = x
    if x.dtype.kind == "f":
        most = float(np.finfo(x.dtype).max)
        for found, number, default in ((x != x, nan, 0.0), (x == np.inf, posinf, most), (x == -np.inf, neginf, -most)):
            result = where(found, default if number is None else number, result).astype(x.dtype, copy=False)
    if not copy:
        x[...] = result
        return x
    return x.copy() if result is x else result


@implements(np.select)
def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tensor:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError("select needs as many choices as conditions, and at least one")
    if any(operand(condition).dtype != BOOL for condition in condlist):
        raise TypeError("each condition of select must be boolean")
    *choices, result = tensors_of(promoted([weak_operand(x) for x in (*choicelist, default)]))
    for condition, choice in reversed(list(zip(condlist, choices))):
        result = where(condition, choice, result)
    return result


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Any:
    a, b = tensors_of([weak_operand(a), weak_operand(b)])
    b = b * 1.0  # integers would wrap in the difference
    with errstate(invalid="ignore"):
        close = ((abs(a - b) <= atol + rtol * abs(b)) & (abs(b) < np.inf)) | (a == b)
    return close | ((a != a) & (b != b)) if equal_nan else close


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> bool:
    return bool(_isclose(a, b, rtol, atol, equal_nan).all())


@implements(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    if np.shape(a1) != np.shape(a2):
        return False
    same = np.equal(a1, a2)
    return bool((same | (np.isnan(a1) & np.isnan(a2)) if equal_nan else same).all())


@implements(np.imag)
def _imag(val: Tensor) -> Any:
    return np.zeros_like(val)


implements(np.real)(lambda val: val)
implements(np.fix)(lambda x, out=None: np.trunc(x, out=out))
implements(np.isposinf)(lambda x, out=None: np.equal(x, np.inf, out=out))
implements(np.isneginf)(lambda x, out=None: np.equal(x, -np.inf, out=out))
implements(np.isreal)(lambda x: np.ones_like(x, bool))
implements(np.iscomplex)(lambda x: np.zeros_like(x, bool))
implements(np.isrealobj)(lambda x: True)
implements(np.iscomplexobj)(lambda x: False)

"""Shortcuts for the commonest eager calls: functions of plain float tensors, their products and their sums.

On small arrays, the general path's type promotion and bookkeeping take several times as long as NumPy does.
Anything unusual (a trace, a stale view, mixed dtypes, a device) takes that path instead.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import scipy.special
from numpy import ndarray

from stagejit.eager.computation import compute
from stagejit.eager.constants import CONSTANTS
from stagejit.eager.context import GRAD_ENABLED
from stagejit.eager.interception import INTERCEPTOR
from stagejit.eager.tape import Var, new_var, record_binary, record_unary
from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor, wrap
from stagejit.ir.primitive import PRIMITIVES, Primitive
from stagejit.numpy_api import products, reductions, special, ufuncs  # noqa: F401 - they register the general paths
from stagejit.numpy_api.registry import checking_arguments
from stagejit.ops import arithmetic, transcendental
from stagejit.ops.contraction import matmul
from stagejit.ops.shaping import sum_

_allocate = object.__new__


def _recorded_value(x: Any) -> Var | None:
    """The value of a plain tensor on the host, if eager code is recording what is computed from it."""
    if type(x) is not Tensor or x._interceptor or ((view := x._sharing) and view.version != view.storage.version):
        return None
    var = x._var
    return var if var[1] and type(var[0]) is ndarray and GRAD_ENABLED.get() and not INTERCEPTOR.get() else None


def _unary(primitive: Primitive, general: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    def unary(x: Any) -> Tensor:
        var: Any = _recorded_value(x)
        return wrap(record_unary(primitive, var[0], var[1])) if var else general(x)

    return unary


def _binary(primitive: Primitive, general: Callable[..., Tensor]) -> Callable[[Any, Any], Tensor]:
    is_product = primitive is matmul

    def binary(x: Any, y: Any) -> Tensor:
        if type(x) is Tensor:
            if x._interceptor or ((view := x._sharing) and view.version != view.storage.version):
                return general(x, y)
            a, a_edge = x._var
        if type(y) is Tensor:
            if y._interceptor or ((view := y._sharing) and view.version != view.storage.version):
                return general(x, y)
            b, b_edge = y._var
            if type(x) is not Tensor:
                if (type(x) is not float and type(x) is not int) or b.dtype.kind != "f":
                    return general(x, y)
                a, a_edge = np.array(x, b.dtype), None
        elif (type(y) is float or type(y) is int) and type(x) is Tensor and a.dtype.kind == "f":
            b, b_edge = np.array(y, a.dtype), None
        else:
            return general(x, y)
        if type(a) is not ndarray or type(b) is not ndarray or a.dtype is not b.dtype or INTERCEPTOR.get():
            return general(x, y)
        if is_product and (a.ndim != 2 or b.ndim != 2 or a.shape[1] != len(b)):
            return general(x, y)
        if (a_edge or b_edge) and GRAD_ENABLED.get():
            var = record_binary(primitive, a, a_edge, b, b_edge)
        elif a.dtype.kind == "f" and CONSTANTS.get() is None:
            var = new_var((compute(primitive, a, b), None))
        else:
            return general(x, y)
        result = _allocate(Tensor)
        result._var = var
        result._grad = result._sharing = result._interceptor = None
        return result

    return binary


def _total(general: Callable[..., Tensor], is_mean: bool) -> Callable[..., Tensor]:
    @wraps(general)
    def total(a: Any, *args: Any, **kwargs: Any) -> Tensor:
        var: Any = _recorded_value(a)
        if var is None or not (rank := var[0].ndim):
            return general(a, *args, **kwargs)
        if not args and not kwargs:
            axes, count = tuple(range(rank)), var[0].size
        elif len(args) + len(kwargs) == 1 and type(axis := args[0] if args else kwargs.get("axis")) is int and -rank <= axis < rank:
            axes, count = (axis % rank,), var[0].shape[axis]
        else:
            return general(a, *args, **kwargs)
        var = record_unary(sum_, var[0], var[1], {"axes": axes})
        return wrap(record_binary(arithmetic.div, *var, np.array(count, var[0].dtype), None) if is_mean else var)

    return total


IMPLEMENTATIONS[np.sum] = _total(IMPLEMENTATIONS[np.sum], is_mean=False)
IMPLEMENTATIONS[np.mean] = _total(IMPLEMENTATIONS[np.mean], is_mean=True)
IMPLEMENTATIONS[scipy.special.expit] = _unary(transcendental.sigmoid, IMPLEMENTATIONS[scipy.special.expit])
IMPLEMENTATIONS[np.matmul] = checking_arguments(_binary(matmul, IMPLEMENTATIONS[np.matmul]), np.matmul)

for _primitive in (arithmetic.add, arithmetic.sub, arithmetic.mul, arithmetic.div):
    IMPLEMENTATIONS[_primitive.evaluate] = _binary(_primitive, IMPLEMENTATIONS[_primitive.evaluate])
for _name in ("tanh", "exp", "log", "sqrt", "sin", "cos", "neg"):
    _primitive = PRIMITIVES[_name]
    IMPLEMENTATIONS[_primitive.evaluate] = _unary(_primitive, IMPLEMENTATIONS[_primitive.evaluate])

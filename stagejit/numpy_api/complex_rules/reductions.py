"""Reductions of complex arrays that are not sums. Complex numbers have no order here, so `max` and `sort` refuse."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from stagejit.eager.complex_tensor import is_complex, joined
from stagejit.eager.tensor import Tensor
from stagejit.numpy_api.arguments import sliced, stored
from stagejit.numpy_api.complex_rules.table import RULES, complex_tensors, refused, rule
from stagejit.numpy_api.norms import power_off_zero
from stagejit.numpy_api.ufunc_calls import by_halving
from stagejit.numpy_api.ufuncs import with_cusp


def _of_nonzero(function: Any) -> Callable[..., Any]:
    return lambda a, *args, **kwargs: function(a != 0, *args, **kwargs)


for _function in (np.any, np.all, np.count_nonzero, np.nonzero, np.flatnonzero, np.argwhere):
    rule(_function)(_of_nonzero(_function))


@rule(np.prod)
def _prod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Tensor:
    return stored(by_halving(np.multiply, a if dtype is None else a.astype(dtype), axis, keepdims), out)


@rule(np.cumprod)
def _cumprod(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
    """Each round doubles the number of factors that an element has gathered."""
    a = a.astype(a.dtype if dtype is None else dtype)
    a, axis = (a.ravel(), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    reach = 1
    while reach < operator.index(a.shape[axis]):
        a = np.concatenate([sliced(a, axis, 0, reach), sliced(a, axis, reach) * sliced(a, axis, 0, -reach)], axis)
        reach *= 2
    return stored(a, out)


rule((np.multiply, "reduce"))(lambda a, axis=0, dtype=None, keepdims=False: _prod(a, axis, dtype, None, keepdims))
rule((np.multiply, "accumulate"))(lambda a, axis=0, dtype=None: _cumprod(a, axis, dtype))


@rule(np.var)
def _var(
    a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False, where: Any = True, correction: Any = None
) -> Tensor:
    options = {"keepdims": keepdims, "where": where} | ({} if correction is None else {"correction": correction})
    real, imag = (np.var(part, axis, ddof=ddof, **options) for part in a._parts)
    return real + imag


@rule(np.std)
def _std(a: Any, axis: Any = None, **options: Any) -> Tensor:
    """As for a real array, the gradient is zero where all elements are equal."""
    deviation = power_off_zero(RULES[np.var](a, axis, **options | {"keepdims": True}), 0.5)
    centred = a - a.mean(axis, keepdims=True, where=options.get("where", True))
    deviation = with_cusp(deviation, *centred._parts)
    return deviation if options.get("keepdims") else deviation.squeeze(tuple(range(a.ndim)) if axis is None else axis)


@rule(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Tensor:
    if is_complex(weights):
        raise refused("average with complex weights")
    return joined(*[np.average(part, axis, weights, keepdims=keepdims) for part in complex_tensors(a)[0]._parts])

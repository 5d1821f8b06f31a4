"""Scans, sorting and searching along the last axis. NaN sorts after every number."""

from typing import Any

import numpy as np

from stagejit.ir.graph import Rewriter, Value
from stagejit.ir.layout import Span, along
from stagejit.ir.primitive import Apply, Example, Primitive, Rules
from stagejit.ir.types import INT64, Type
from stagejit.ops.arithmetic import add, mul
from stagejit.ops.library import routine, shared_item
from stagejit.ops.movement import concatenate, pad, slice_
from stagejit.ops.shaping import filled, reshaped


def _part(ap: Apply, x: Any, start: int, length: int, step: int = 1) -> Any:
    return ap(slice_, x, window=along(x.shape, len(x.shape) - 1, Span(start, length, step)))


def _reversed(ap: Apply, x: Any) -> Any:
    return x if x.shape[-1] in (0, 1) else _part(ap, x, x.shape[-1] - 1, x.shape[-1], -1)


def _cumprod_rule(ap: Apply, g: Any, out: Any, x: Any) -> Any:
    """The product before i, times `t[i] = g[i] + x[i + 1] * t[i + 1]`. Dividing by `x` would fail at zeros."""
    length, last = x.shape[-1], len(x.shape) - 1
    if length <= 1:
        return g
    reach, links = 1, _part(ap, x, 1, length - 1)  # `links[i]` is the product of the `reach` elements after i
    while reach < length:
        if reach > 1:
            links = ap(mul, _part(ap, links, 0, length - reach), _part(ap, links, reach // 2, length - reach))
        later = ap(mul, links, _part(ap, g, reach, length - reach))
        g = ap(add, g, ap(pad, later, window=along(x.shape, last, Span(0, length - reach)), shape=x.shape))
        reach *= 2
    one = filled(ap, 1, Type(x.dtype, (*x.shape[:-1], 1)))
    return ap(mul, g, ap(concatenate, one, _part(ap, out, 0, length - 1), axis=last))


def _scan(name: str, ufunc: np.ufunc, rule: Any, **fields: Any) -> Primitive:
    examples = Example(((2, 5),), {}), Example(((3,),), {})
    return routine(
        name,
        1,
        lambda x: Type(x.dtype, x.shape),
        lambda x: ufunc.accumulate(x, -1, x.dtype),
        Rules(rule),
        *examples,
        **fields,
    )


cumsum: Primitive = _scan(
    "cumsum", np.add, lambda ap, g, _out, _x: _reversed(ap, ap(cumsum, _reversed(ap, g))), is_linear=True
)
cumprod = _scan("cumprod", np.multiply, _cumprod_rule)

# Equal elements keep their order.
argsort = routine(
    "argsort",
    1,
    lambda x: Type(INT64, x.shape),
    lambda x: np.argsort(x, kind="stable"),
    None,
    Example(((2, 21),), {}),
)


def _evaluate_searchsorted(table: np.ndarray, keys: np.ndarray, right: bool) -> np.ndarray:
    side: Any = "right" if right else "left"
    if keys.size and not any(table.strides[:-1]):  # one table serves the whole batch
        return np.searchsorted(table[(0,) * (table.ndim - 1)], keys, side)
    places = np.empty(keys.shape, INT64)
    for row in np.ndindex(keys.shape[:-1]):
        places[row] = np.searchsorted(table[row], keys[row], side)
    return places


def _rewrite_searchsorted(rw: Rewriter, table: Value, keys: Value, right: bool) -> Value | None:
    shared = shared_item(rw, table, 1)
    return shared and reshaped(
        rw, rw(searchsorted, shared, reshaped(rw, keys, (keys.type.size,)), right=right), keys.shape
    )


# For each key, how many elements of the sorted table are less than it or, with `right`, not greater.
searchsorted: Primitive = routine(
    "searchsorted",
    1,
    lambda table, keys, right: Type(INT64, keys.shape),
    _evaluate_searchsorted,
    None,
    *(Example((np.array([[0, 1, 1], [2, 4, 5]]), np.arange(8).reshape(2, 4)), {"right": x}) for x in (False, True)),
    rewrite=_rewrite_searchsorted,
)

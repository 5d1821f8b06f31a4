"""Helpers that convert the arguments of array functions, and that store their results."""

from typing import Any

import numpy as np

from stagejit.devices import library_of
from stagejit.eager.complex_tensor import real_tensors
from stagejit.eager.dynamic import Dynamic
from stagejit.eager.handle import read
from stagejit.eager.interception import innermost
from stagejit.eager.placement import placed_like
from stagejit.eager.tape import owned, record
from stagejit.eager.tensor import Tensor, as_supported_array, operand, shape_of, wrap
from stagejit.errors import ComplexError
from stagejit.ir.sizes import Size
from stagejit.ir.types import FLOAT64, INT64, Type, supported
from stagejit.ops.shaping import filled


def holds_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, list | tuple) and any(map(holds_tensor, value)))


def has_gradient(value: Any) -> bool:
    """Whether the value is a tensor that is being differentiated, which must not become a Python number."""
    return isinstance(value, Tensor) and any(operand(part).edge for part in real_tensors(value))


def as_array(value: Any) -> Any:
    """The value as a tensor or an ndarray. An ndarray is left as it is, since it mixes with tensors on any device."""
    if isinstance(value, Tensor):
        return value
    if type(value) is Dynamic or library_of(value):
        return wrap(operand(value))
    return np.stack(list(map(as_array, value))) if holds_tensor(value) else as_supported_array(value)


def real_or_complex(value: Any) -> Any:
    """As `as_array`, but it takes complex ndarrays and numbers too."""
    try:
        return as_array(value)
    except ComplexError:
        if type(value) is Dynamic or library_of(value):
            return Tensor(value)
    return np.stack(list(map(real_or_complex, value))) if holds_tensor(value) else np.asarray(value)


def real_array(value: Any) -> Any:
    """As `as_array`, but a complex tensor raises `ComplexError`, as a complex ndarray does."""
    supported((x := as_array(value)).dtype)
    return x


def floating(value: Any) -> Any:
    """As `real_array`, with integers and booleans in float64."""
    x = as_array(value)
    return x if x.dtype.kind == "f" else real_array(x).astype(FLOAT64)


def conjugated(x: Any) -> Any:
    """`np.conjugate`, which doesn't copy a real array."""
    return x.conj() if x.dtype.kind == "c" else x


def array_operand(value: Any) -> Any:
    """Like `operand`, but for a nested list of tensors too."""
    return operand(as_array(value) if isinstance(value, list | tuple) else value)


def as_tensor(value: Any, beside: Tensor) -> Tensor:
    """Converts `value` to a tensor. Anything that isn't one already is copied to the device of `beside`."""
    value = as_array(value)
    return value if isinstance(value, Tensor) else wrap(placed_like(owned(value), read(real_tensors(beside)[0])))


def any_tensor(value: Any, beside: Tensor) -> Tensor:
    """As `as_tensor`, for a value that may be complex."""
    x = real_or_complex(value)
    return Tensor(x).to(beside.device) if isinstance(x, np.ndarray) and x.dtype.kind == "c" else as_tensor(x, beside)


def known(value: Any) -> Any:
    """A tensor's data as an ndarray, for when a result's shape depends on it. A trace guards the values."""
    return value._observed() if isinstance(value, Tensor) else value


def anywhere(fault: Any) -> bool:
    """Whether any element is true. Under `vmap` it looks at all examples at once, so use it only to reject an input."""
    if isinstance(fault, Tensor) and (batcher := innermost().batcher_of([var := read(fault)])):
        whole = batcher.outer_batch(var)
        with batcher.outside():
            return anywhere(wrap(whole))
    return bool(np.any(fault))


def positions(size: int) -> Any:
    """`np.arange(size)`, which is a tensor where the size is symbolic."""
    if type(size) is Size:
        return np.cumsum(wrap(filled(record, 1, Type(INT64, (size,))))) - 1
    return np.arange(size)


def positions_along(shape: tuple[int, ...], axis: int) -> Any:
    """The indices along one axis, reshaped so that they broadcast against `shape`."""
    return positions(shape[axis])[(slice(None),) + (None,) * (len(shape) - axis - 1)]


def sliced(x: Any, axis: int, start: Any = None, stop: Any = None, step: int | None = None) -> Any:
    return x[(slice(None),) * axis + (slice(start, stop, step),)]


def check_cast(source: np.dtype, target: np.dtype, casting: Any) -> None:
    if not np.can_cast(source, target, casting):
        raise TypeError(f"Cannot cast array data from {source!r} to {target!r} according to the rule {casting!r}")


def stored(result: Tensor, out: Any) -> Any:
    """`result`, written to `out` if that is given."""
    if out is None:
        return result
    if shape_of(out) != shape_of(result):
        raise ValueError(f"the result has shape {result.shape}, but out has shape {np.shape(out)}")
    check_cast(result.dtype, out.dtype, "same_kind")
    out[...] = result
    return out

"""Set operations, and other functions that pick elements by their values. A gradient goes to the element picked."""

from typing import Any

import numpy as np

from stagejit.numpy_api.arguments import as_array, as_tensor, known
from stagejit.numpy_api.on_data import tensors_in
from stagejit.numpy_api.registry import implements


def _vectors(ar1: Any, ar2: Any, assume_unique: bool) -> list[Any]:
    vectors = [as_tensor(x, next(tensors_in([ar1, ar2]))).reshape(-1) for x in (ar1, ar2)]
    return vectors if assume_unique else [np.unique(x) for x in vectors]


implements(np.union1d)(lambda ar1, ar2: np.unique(np.concatenate(_vectors(ar1, ar2, True))))


@implements(np.intersect1d)
def _intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False) -> Any:
    first, second = _vectors(ar1, ar2, True)
    common, *places = np.intersect1d(known(first), known(second), assume_unique, True)
    values = first[places[0]].astype(common.dtype)
    return (values, *[as_tensor(x, first) for x in places]) if return_indices else values


@implements(np.setdiff1d)
def _setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    first, second = _vectors(ar1, ar2, assume_unique)
    return first[~np.isin(known(first), known(second))]


@implements(np.setxor1d)
def _setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    first, second = _vectors(ar1, ar2, assume_unique)
    return np.sort(np.concatenate([_setdiff1d(first, second, True), _setdiff1d(second, first, True)]))


def _unique_with(function: Any, *wanted: bool) -> None:
    """Implements one of the Array API's forms of `unique`, which returns the named tuple that NumPy's does."""
    result_type: Any = type(function([0]))
    implements(function)(lambda x: result_type(*np.unique(x, *wanted, equal_nan=False)))  # type: ignore[call-overload]


implements(np.unique_values)(lambda x: np.unique(x, equal_nan=False))
_unique_with(np.unique_all, True, True, True)
_unique_with(np.unique_inverse, False, True)
_unique_with(np.unique_counts, False, False, True)


@implements(np.trim_zeros)
def _trim_zeros(filt: Any, trim: Any = "fb") -> Any:
    is_nonzero = known(filt != 0)
    if not (kept := np.trim_zeros(is_nonzero, trim)).size:
        return filt[tuple(map(slice, kept.shape))]
    starts = np.argwhere(is_nonzero).min(0) * ("f" in trim.lower())
    return filt[tuple(slice(start, start + size) for start, size in zip(starts, kept.shape))]


@implements(np.array_equiv)
def _array_equiv(a1: Any, a2: Any) -> Any:
    a1, a2 = as_array(a1), as_array(a2)
    if any(n != m and n != 1 and m != 1 for n, m in zip(a1.shape[::-1], a2.shape[::-1])):
        return False
    a1, a2 = np.broadcast_arrays(a1, a2)
    return np.array_equal(a1, a2)

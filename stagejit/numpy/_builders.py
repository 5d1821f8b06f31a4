"""The objects that build an array when they are indexed: `r_`, `c_`, `mgrid` and `ogrid`."""

from typing import Any

import numpy as np

from stagejit.eager.tensor import Tensor
from stagejit.errors import UnsupportedError
from stagejit.numpy._constructors import CONSTRUCTORS
from stagejit.numpy._functions import holds_dynamic
from stagejit.numpy_api.on_data import as_tensors, tensors_in


def _is_plain(items: tuple[Any, ...]) -> bool:
    """Whether NumPy can build the array, because no item and no bound of a slice is a tensor or symbolic."""
    parts = [(x.start, x.stop, x.step) if isinstance(x, slice) else x for x in items]
    return next(tensors_in(parts), None) is None and not holds_dynamic(parts)


def _range(item: slice) -> Any:
    """The numbers that a slice stands for. An imaginary step is their count, and then the stop is included."""
    start, step = 0 if item.start is None else item.start, 1 if item.step is None else item.step
    if isinstance(step, complex | np.complexfloating):
        return CONSTRUCTORS["linspace"](start, item.stop, int(abs(complex(step))))
    return CONSTRUCTORS["arange"](start, item.stop, step)


class _Concatenator:
    """`axis` is the one to join along. An item gets at least `rank` axes, of which its own start at `first_axis`."""

    def __init__(self, original: Any, axis: int, rank: int, first_axis: int) -> None:
        self._original, self._defaults, self.__doc__ = original, (axis, rank, first_axis), original.__doc__

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if _is_plain(items):
            return as_tensors(self._original[key])
        options = []
        if isinstance(items[0], str):
            if items[0] in ("r", "c"):
                raise UnsupportedError(f"the directive {items[0]!r} makes a numpy.matrix, which can't hold tensors")
            options, items = [int(x) for x in items[0].split(",")], items[1:]
        axis, rank, first_axis = *options, *self._defaults[len(options) :]
        parts = [_range(x) if isinstance(x, slice) else CONSTRUCTORS["asarray"](x) for x in items]
        # As in arithmetic, a Python number takes the precision of the arrays that it meets.
        kinds = [type(x)() if type(x) in (int, float, complex) else part.dtype for x, part in zip(items, parts)]
        dtype = np.result_type(*kinds)
        device = next((x.device for x in tensors_in(items)), parts[0].device)
        return np.concatenate([self._widened(x.astype(dtype).to(device), rank, first_axis) for x in parts], axis)

    @staticmethod
    def _widened(part: Tensor, rank: int, first_axis: int) -> Tensor:
        if (added := rank - part.ndim) <= 0:
            return part
        before = first_axis + added + 1 if first_axis < 0 else first_axis
        return part[(None,) * before + (...,) + (None,) * (added - before)]


class _Grid:
    def __init__(self, original: Any) -> None:
        self._original, self.__doc__ = original, original.__doc__

    def __getitem__(self, key: Any) -> Any:
        if _is_plain(key if isinstance(key, tuple) else (key,)):
            return as_tensors(self._original[key])
        if isinstance(key, slice):
            return _range(key)
        ranges = [_range(x) for x in key]
        common = np.result_type(*ranges)
        grids = np.meshgrid(*[x.astype(common) for x in ranges], indexing="ij", sparse=self._original.sparse)
        return tuple(grids) if self._original.sparse else np.stack(grids)


r_, c_ = _Concatenator(np.r_, 0, 1, -1), _Concatenator(np.c_, -1, 2, 0)
mgrid, ogrid = _Grid(np.mgrid), _Grid(np.ogrid)

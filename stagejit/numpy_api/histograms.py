"""Histograms, which are differentiable by their weights."""

import operator
from typing import Any

import numpy as np

from stagejit.eager.tape import record
from stagejit.eager.tensor import operand, wrap
from stagejit.errors import UnsupportedError
from stagejit.ir.types import INT64
from stagejit.numpy_api.arguments import anywhere, as_array, as_tensor, floating
from stagejit.numpy_api.on_data import tensors_in
from stagejit.numpy_api.registry import implements
from stagejit.ops.indexing import scatter_add


def _edges(a: Any, bins: Any, bounds: Any) -> Any:
    if isinstance(bins, str):
        raise UnsupportedError(f"bins={bins!r} is not supported on tensors; give the number of bins, or their edges")
    if np.ndim(bins := bins if isinstance(bins, int) else as_array(bins)):
        if bins.ndim != 1 or anywhere(bins[1:] < bins[:-1]):
            raise ValueError("`bins` must be 1d and increase monotonically, when an array")
        return as_tensor(bins, a).copy()
    if (count := operator.index(bins)) < 1:
        raise ValueError("`bins` must be positive, when an integer")
    if bounds is None:
        bounds = (a.min(), a.max()) if a.size else (0, 1)
    low, high = (floating(as_tensor(x, a)).astype(floating(a).dtype) for x in bounds)
    if anywhere(~(np.isfinite(low) & np.isfinite(high) & (low <= high))):
        raise ValueError("the range of a histogram must be finite, and its max no smaller than its min")
    margin = (low == high).astype(low.dtype) / 2
    return np.linspace(low - margin, high + margin, count + 1)


@implements(np.histogram_bin_edges)
def _histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    return _histogram(a, bins, range, weights=weights)[1]


@implements(np.histogram)
def _histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    a = as_tensor(a, next(tensors_in([a, bins, range, weights])))
    weights = np.ones_like(a, INT64) if weights is None else as_tensor(weights, a)
    if weights.shape != a.shape:
        raise ValueError("weights should have the same shape as a.")
    edges = _edges(a := a.reshape(-1), bins, range)
    # The first and the last place collect what lies outside the edges. The last bin includes its right edge.
    places = np.searchsorted(edges, a, "right") - (a == edges[-1])
    counts = wrap(record(scatter_add, operand(weights.reshape(-1)), operand(places), rows=len(edges) + 1))[1:-1]
    return (counts / np.diff(edges) / counts.sum() if density else counts.copy()), edges

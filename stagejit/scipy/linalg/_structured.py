"""Matrices that are built from vectors or from blocks."""

import operator
from itertools import accumulate
from typing import Any

import numpy as np

from stagejit.eager.tensor import Tensor
from stagejit.numpy_api.arguments import any_tensor, real_or_complex
from stagejit.scipy.linalg._arguments import or_scipys


def _alike(arguments: Any, core_axes: int) -> list[Any]:
    """The arguments as tensors of one dtype, with at least `core_axes` axes, and before those one batch."""
    arrays = [x[(None,) * (core_axes - x.ndim)] if x.ndim < core_axes else x for x in map(real_or_complex, arguments)]
    beside, dtype = next(x for x in arrays if isinstance(x, Tensor)), np.result_type(*[x.dtype for x in arrays])
    arrays = [any_tensor(x, beside).astype(dtype, copy=False) for x in arrays]
    if all(x.ndim == core_axes for x in arrays):
        return arrays
    batch = np.broadcast_shapes(*[x.shape[:-core_axes] for x in arrays])
    return [np.broadcast_to(x, batch + x.shape[-core_axes:]) for x in arrays]


def _indices(x: Any) -> np.ndarray:
    return np.arange(operator.index(x.shape[-1]))


@or_scipys
def block_diag(*arrs: Any) -> Any:
    """The matrix that has these blocks along its diagonal."""
    blocks = _alike(arrs, 2)
    edges = list(accumulate([x.shape[-1] for x in blocks], initial=0))
    margins = [
        [(0, 0)] * (x.ndim - 1) + [(start, edges[-1] - stop)] for x, start, stop in zip(blocks, edges, edges[1:])
    ]
    return np.concatenate([np.pad(x, margin) for x, margin in zip(blocks, margins)], axis=-2)


@or_scipys
def toeplitz(c: Any, r: Any = None) -> Any:
    """The matrix with constant diagonals whose first column is `c`, and whose first row continues as `r` does."""
    c, r = _alike([c, np.conjugate(real_or_complex(c)) if r is None else r], 1)
    rows, columns = _indices(c), _indices(r)
    return np.concatenate([c[..., ::-1], r[..., 1:]], axis=-1)[..., rows[::-1, None] + columns]


@or_scipys
def hankel(c: Any, r: Any = None) -> Any:
    """The matrix with constant antidiagonals whose first column is `c`, and whose last row continues as `r` does."""
    c, r = _alike([c, np.zeros_like(real_or_complex(c)) if r is None else r], 1)
    return np.concatenate([c, r[..., 1:]], axis=-1)[..., _indices(c)[:, None] + _indices(r)]


@or_scipys
def circulant(c: Any) -> Any:
    """The matrix whose columns are the rotations of `c`."""
    (c,) = _alike([c], 1)
    return c[..., _indices(c)[:, None] - _indices(c)]

"""Convolution and correlation in any number of dimensions. Without a tensor, each gives SciPy's own result."""

import operator
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import stagejit.numpy
from stagejit.numpy_api.arguments import conjugated, holds_tensor, real_or_complex

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d"]

_MOST_TERMS = 49  # a kernel up to this size is a sum of shifted slices, which fuses into one loop and copies nothing
# NumPy's mode of padding for each of SciPy's boundaries.
_PADDINGS = {"fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap"}
_PADDINGS |= {"symm": "symmetric", "symmetric": "symmetric"}


def _scipy() -> Any:
    import scipy.signal  # it takes longer to import than stagejit does, and tensors never need it

    return scipy.signal


def _operands(in1: Any, in2: Any, mode: str) -> tuple[Any, Any]:
    if mode not in ("full", "same", "valid"):
        raise ValueError("acceptable mode flags are 'valid', 'same', or 'full'")
    x, y = real_or_complex(in1), real_or_complex(in2)
    if x.ndim != y.ndim:
        raise ValueError("in1 and in2 should have the same dimensionality")
    if x.size == 0 or y.size == 0:
        raise ValueError("in1 and in2 must not be empty")
    dtype = np.result_type(x, y)
    return x.astype(dtype, copy=False), y.astype(dtype, copy=False)


def _covers(x: Any, y: Any) -> bool:
    return all(n >= m for n, m in zip(x.shape, y.shape))


def _valid(x: Any, y: Any) -> Any:
    """The convolution at the places where one array lies wholly within the other."""
    x, y = (x, y) if _covers(x, y) else (y, x)
    if not _covers(x, y):
        raise ValueError("For 'valid' mode, one must be at least as large as the other in every dimension")
    if y.size <= _MOST_TERMS:
        sizes = [n - m + 1 for n, m in zip(x.shape, y.shape)]
        kernel, corners = np.flip(y), np.ndindex(*map(operator.index, y.shape))
        terms = (kernel[at] * x[tuple(slice(i, i + n) for i, n in zip(at, sizes))] for at in corners)
        return reduce(operator.add, terms)
    return np.tensordot(sliding_window_view(x, y.shape), np.flip(y), y.ndim)


def _margins(kernel: Any, mode: str, is_late: bool = False) -> list[tuple[Any, Any]]:
    """The padding before and after each axis. `is_late` takes the later of the two centres of an even kernel."""
    if mode == "full":
        return [(m - 1, m - 1) for m in kernel.shape]
    return [((m - 1) // 2, m // 2) if is_late else (m // 2, (m - 1) // 2) for m in kernel.shape]


def _convolved(x: Any, y: Any, mode: str, method: str) -> Any:
    if method not in ("auto", "direct", "fft"):
        raise ValueError("Acceptable method flags are 'auto', 'direct', or 'fft'.")
    if x.ndim == 0:
        return x * y
    if mode == "valid":
        return _valid(x, y)
    if x.size >= y.size:
        return _valid(np.pad(x, _margins(y, mode)), y)
    full = _valid(np.pad(y, _margins(x, "full")), x)  # the smaller array is the kernel, which keeps the windows small
    return (
        full if mode == "full" else full[tuple(slice((m - 1) // 2, (m - 1) // 2 + n) for n, m in zip(x.shape, y.shape))]
    )


def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """The convolution of two arrays of equal rank. With a tensor, every `method` computes the direct sum."""
    if not holds_tensor([in1, in2]):
        return _scipy().convolve(in1, in2, mode, method)
    return _convolved(*_operands(in1, in2, mode), mode, method)


def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """The cross-correlation, which is the convolution with `in2` reversed and conjugated."""
    if not holds_tensor([in1, in2]):
        return _scipy().correlate(in1, in2, mode, method)
    x, y = _operands(in1, in2, mode)
    return _convolved(x, _mirrored(y), mode, method)


def _mirrored(y: Any) -> Any:
    return np.flip(conjugated(y))


def _on_images(in1: Any, in2: Any, mode: str, boundary: str, fillvalue: Any, is_correlation: bool) -> Any:
    x, y = _operands(in1, in2, mode)
    if x.ndim != 2:
        raise ValueError("the inputs must both be 2-D arrays")
    if boundary not in _PADDINGS:
        raise ValueError("Acceptable boundary flags are 'fill', 'circular' (or 'wrap'), and 'symmetric' (or 'symm').")
    if np.size(fillvalue) != 1:
        raise ValueError("`fillvalue` must be scalar or an array with one element")
    y = _mirrored(y) if is_correlation else y
    if mode == "valid":
        return _valid(x, y)
    filling = {"constant_values": fillvalue} if _PADDINGS[boundary] == "constant" else {}
    return _valid(stagejit.numpy.pad(x, _margins(y, mode, is_correlation), _PADDINGS[boundary], **filling), y)


def convolve2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
    """The convolution of two matrices. Beyond its edges, `in1` is `fillvalue`, or wraps, or is mirrored."""
    if not holds_tensor([in1, in2, fillvalue]):
        return _scipy().convolve2d(in1, in2, mode, boundary, fillvalue)
    return _on_images(in1, in2, mode, boundary, fillvalue, is_correlation=False)


def correlate2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
    """The cross-correlation of two matrices, with the boundaries of `convolve2d`."""
    if not holds_tensor([in1, in2, fillvalue]):
        return _scipy().correlate2d(in1, in2, mode, boundary, fillvalue)
    return _on_images(in1, in2, mode, boundary, fillvalue, is_correlation=True)

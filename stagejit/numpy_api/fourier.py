"""`np.fft`. The length of a transformed axis is fixed in a trace, and the other sizes may vary."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from stagejit.eager.complex_tensor import is_complex, joined, real_tensors
from stagejit.eager.tape import record
from stagejit.eager.tensor import Tensor, operand, wrap
from stagejit.numpy_api.arguments import floating, stored
from stagejit.numpy_api.complex_rules.table import rule
from stagejit.numpy_api.registry import implements
from stagejit.ops import fourier as ops


def scale_for(norm: str | None, length: int, is_inverse: bool) -> float:
    if norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    if norm == "ortho":
        return 1 / math.sqrt(length)
    return 1 / length if (norm == "forward") != is_inverse else 1.0


def checked_length(n: Any) -> int:
    if (n := operator.index(n)) < 1:
        raise ValueError(f"Invalid number of FFT data points ({n}) specified.")
    return n


def last_axis(x: Any, axis: int, length: int) -> Any:
    """`x` with `axis` last, and cut or padded with zeros to `length`."""
    x, missing = x if axis == x.ndim - 1 else x.swapaxes(axis, -1), length - operator.index(x.shape[axis])
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing > 0 else x[..., :length] if missing else x


def _transformed(kind: str, a: Any, n: Any, axis: int, norm: str | None) -> Tensor:
    """One transform along one axis. `kind` is the name of NumPy's function."""
    a = a if is_complex(a) else floating(a)
    if is_complex(a) and kind in ("rfft", "ihfft"):
        raise TypeError(f"{kind} takes a real array, not {a.dtype}")
    axis, to_real = normalize_axis_index(axis, a.ndim), kind in ("irfft", "hfft")
    length = checked_length(n if n is not None else 2 * (a.shape[axis] - 1) if to_real else a.shape[axis])
    scale = scale_for(norm, length, kind.startswith("i"))
    parts = [last_axis(x, axis, length // 2 + 1 if to_real else length) for x in real_tensors(a)]
    if kind in ("rfft", "ihfft"):
        real, imag = map(wrap, record(ops.rfft, operand(parts[0])))
        results = [real, -imag if kind == "ihfft" else imag]
    else:
        real, imag = parts if parts[1:] else (parts[0], np.zeros_like(parts[0]))
        if to_real:
            imag = -imag if kind == "hfft" else imag
            results = [wrap(record(ops.irfft, operand(real), operand(imag), odd=length % 2 == 1))]
        else:
            order = 1 if kind == "fft" else -1
            results = list(map(wrap, record(ops.fft, *map(operand, (real, imag)[::order]))))[::order]
    results = [x if scale == 1 else x * scale for x in results]
    results = [x if axis == a.ndim - 1 else x.swapaxes(axis, -1) for x in results]
    return results[0] if to_real else joined(*results)


def _along_one_axis(kind: str) -> Callable[..., Tensor]:
    def transform(a: Any, n: Any = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Tensor:
        return stored(_transformed(kind, a, n, axis, norm), out)

    return transform


def lengths_and_axes(a: Any, s: Any, axes: Any) -> list[tuple[int | None, int]]:
    """Each transformed axis with its length, which is None if `s` doesn't give it."""
    if axes is None:
        axes = range(a.ndim) if s is None else range(-len(s), 0)
    if s is not None and len(s) != len(axes):
        raise ValueError("Shape and axes have different lengths.")
    return [(a.shape[axis] if n == -1 else n, axis) for n, axis in zip([None] * len(axes) if s is None else s, axes)]


def along_axes(kind: str, a: Any, s: Any, axes: Any, norm: str | None) -> Tensor:
    """The last of the axes gets the transform `kind`, and the others get the complex one in the same direction."""
    steps: Sequence[Any] = lengths_and_axes(a, s, axes)
    if not steps and kind not in ("fft", "ifft"):
        raise ValueError(f"{kind}n needs at least one axis")
    steps = [(kind if at == len(steps) - 1 else "ifft" if kind[0] == "i" else "fft", *x) for at, x in enumerate(steps)]
    for own, n, axis in steps if kind in ("irfft", "hfft") else steps[::-1]:
        a = _transformed(own, a, n, axis, norm)
    return a


def _along_several_axes(kind: str, default: Any) -> Callable[..., Tensor]:
    def transform(a: Any, s: Any = None, axes: Any = default, norm: str | None = None, out: Any = None) -> Tensor:
        return stored(along_axes(kind, a, s, axes, norm), out)

    return transform


def _register(name: str, function: Callable[..., Tensor]) -> None:
    implements(getattr(np.fft, name))(rule(getattr(np.fft, name))(function))


for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _register(_kind, _along_one_axis(_kind))
for _kind in ("fft", "ifft", "rfft", "irfft"):
    _register(f"{_kind}2", _along_several_axes(_kind, (-2, -1)))
    _register(f"{_kind}n", _along_several_axes(_kind, None))


def _shift(direction: int) -> Callable[..., Tensor]:
    def shift(x: Any, axes: Any = None) -> Any:
        axes = tuple(range(x.ndim)) if axes is None else tuple(np.atleast_1d(axes).tolist())
        return np.roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axes)

    return shift


implements(np.fft.fftshift)(_shift(1))
implements(np.fft.ifftshift)(_shift(-1))

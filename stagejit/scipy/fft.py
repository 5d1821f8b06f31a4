"""Fourier, cosine and sine transforms. Each gives SciPy's own result when its argument is not a tensor."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.fft
from numpy.lib.array_utils import normalize_axis_index
from scipy.fft import fftfreq, fftshift, ifftshift, next_fast_len, rfftfreq

from stagejit.eager.complex_tensor import is_complex, joined
from stagejit.eager.tensor import Tensor
from stagejit.numpy_api import fourier
from stagejit.numpy_api.arguments import floating
from stagejit.numpy_api.registry import require_default

__all__ = ["fftfreq", "fftshift", "ifftshift", "next_fast_len", "rfftfreq"]

# Each type is a sum over n of `2 * x[n] * cos(pi * (n + a) * (k + b) / (N + c))`, or of the sine, with these a, b, c.
_OFFSETS = {
    "dct": {1: (0, 0, -1), 2: (0.5, 0, 0), 3: (0, 0.5, 0), 4: (0.5, 0.5, 0)},
    "dst": {1: (1, 1, 1), 2: (0.5, 1, 0), 3: (1, 0.5, 0), 4: (0.5, 0.5, 0)},
}


def _trigonometric(name: str, x: Any, n: Any, axis: int, type: int, norm: Any, orthogonalize: Any) -> Any:
    """A cosine or a sine transform, as part of a Fourier transform of twice the length."""
    if is_complex(x):
        return joined(*[_trigonometric(name, part, n, axis, type, norm, orthogonalize) for part in x._parts])
    is_inverse, axis = name.startswith("i"), normalize_axis_index(axis, x.ndim)
    if type not in (1, 2, 3, 4):
        raise ValueError(f"invalid type {type!r} of {name}; it is 1, 2, 3 or 4")
    a, b, c = _OFFSETS[name[-3:]][{2: 3, 3: 2}.get(type, type) if is_inverse else type]
    length = fourier.checked_length(x.shape[axis] if n is None else n)
    x, period = fourier.last_axis(floating(x), axis, length), fourier.checked_length(length + c)
    places = np.arange(length)
    is_orthogonal = norm == "ortho" if orthogonalize is None else orthogonalize
    # A term at either end of the period is its own mirror image, and so counts half.
    before = np.where((places + a) % period == 0, math.sqrt(0.5) if is_orthogonal else 0.5, 1)
    after = np.where(((places + b) % period == 0) & bool(is_orthogonal), math.sqrt(2), 2)
    after = after * fourier.scale_for(norm, 2 * period, is_inverse) * np.exp(-1j * np.pi * a * (places + b) / period)
    pair = np.result_type(x.dtype, 1j)
    if b % 1:
        spectrum = np.fft.fft(x * (before * np.exp(-1j * np.pi * b * places / period)).astype(pair), 2 * period)
    else:
        spectrum = np.fft.rfft(x * before.astype(x.dtype), 2 * period)
    spectrum = spectrum[..., int(b) : int(b) + length] * after.astype(pair)
    return (spectrum.real if name.endswith("dct") else -spectrum.imag).swapaxes(axis, -1)


def _on_tensor(name: str, x: Tensor, given: dict[str, Any]) -> Tensor:
    """`overwrite_x` and `workers` only allow things that are never needed here."""
    require_default(name, plan=(given.get("plan"), None))
    kind, norm = name.rstrip("2n"), given["norm"]
    s: Any
    axes: Any
    if "axis" in given:
        s, axes = None if given["n"] is None else [fourier.checked_length(given["n"])], [given["axis"]]
    else:
        s, axes = (None if value is None else np.atleast_1d(value).tolist() for value in (given["s"], given["axes"]))
        if axes is not None and len({normalize_axis_index(axis, x.ndim) for axis in axes}) < len(axes):
            raise ValueError("all axes must be unique")
    if kind.endswith("fft"):
        return fourier.along_axes(kind, x, s, axes, norm)
    for n, axis in fourier.lengths_and_axes(x, s, axes):
        x = _trigonometric(kind, x, n, axis, given["type"], norm, given["orthogonalize"])
    return x


def _define(name: str, description: str) -> Callable[..., Any]:
    original = getattr(scipy.fft, name)
    signature = inspect.signature(original)

    def transform(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        x = call.arguments["x"]
        return _on_tensor(name, x, call.arguments) if isinstance(x, Tensor) else original(*args, **kwargs)

    transform.__name__ = transform.__qualname__ = name
    transform.__doc__, transform.__signature__ = description, signature  # type: ignore[attr-defined]
    __all__.append(name)
    return transform


_KINDS = {
    "fft": "Fourier transform",
    "rfft": "Fourier transform of a real array",
    "hfft": "Fourier transform of a Hermitian array",
    "dct": "cosine transform",
    "dst": "sine transform",
}
for _kind, _meaning in _KINDS.items():
    for _suffix, _where in {"": "one axis", "2": "two axes", "n": "several axes"}.items():
        for _prefix, _direction in {"": "", "i": "inverse "}.items():
            if _suffix != "2" or _kind.endswith("fft"):
                _name = f"{_prefix}{_kind}{_suffix}"
                globals()[_name] = _define(_name, f"The {_direction}{_meaning}, along {_where}.")

"""Discrete Fourier transforms along the last axis, with no scaling. A complex array is two real ones.

The inverse of `fft` needs no primitive, since it is `fft` with the two parts swapped on the way in and on the way out.
"""

from functools import partial
from typing import Any

import numpy as np

from stagejit.ir.primitive import Apply, Attrs, Example, Primitive
from stagejit.ir.types import Type
from stagejit.ops.arithmetic import mul
from stagejit.ops.library import routine
from stagejit.ops.shaping import filled


def signal_length(frequencies: int, odd: bool) -> int:
    """The length of a real signal, from that of its spectrum."""
    return 2 * (frequencies - 1) + odd


def has_mirror(length: int) -> np.ndarray:
    """For each frequency of a real signal, whether it stands for a negative one too. The others are real."""
    return 2 * np.arange(length // 2 + 1) % length != 0


# These three take NumPy or CuPy as `xp`.


def _complex(xp: Any, real: Any, imag: Any) -> Any:
    z = xp.empty(real.shape, np.result_type(real.dtype, np.complex64))
    z.real, z.imag = real, imag
    return z


def _parts(z: Any) -> tuple[Any, Any]:
    return z.real.copy(), z.imag.copy()


def transform(xp: Any, real: Any, imag: Any) -> tuple[Any, Any]:
    return _parts(xp.fft.fft(_complex(xp, real, imag)))


def real_transform(xp: Any, x: Any) -> tuple[Any, Any]:
    return _parts(xp.fft.rfft(x))


def inverse_real_transform(xp: Any, real: Any, imag: Any, odd: bool) -> Any:
    spectrum, length = _complex(xp, real, imag), signal_length(real.shape[-1], odd)
    spectrum.imag[..., :: length if odd else length // 2] = 0  # cuFFT doesn't ignore these, as NumPy does
    return xp.fft.irfft(spectrum, length, norm="forward")


def _checked(length: Any, *parts: Any) -> int:
    if type(parts[0].shape[-1]) is not int or length < 1 or parts[0].shape != parts[-1].shape:
        raise ValueError("a Fourier transform needs a fixed, positive length, and parts of one shape")
    return length


def _resized(x: Any, length: int) -> Type:
    return Type(x.dtype, (*x.shape[:-1], length))


class _Adjoint:
    """The derivative of a linear primitive, which `adjoint(ap, types, *cotangents)` gives for all operands at once."""

    def __init__(self, adjoint: Any) -> None:
        self._adjoint = adjoint

    def reads(self, needed: tuple[bool, ...], attrs: Attrs) -> tuple[bool, tuple[bool, ...]]:
        return False, (False,) * len(needed)

    def pull_back(self, ap: Apply, cotangents: Any, outputs: Any, operands: Any, needed: Any, attrs: Attrs) -> Any:
        like = next(g for g in cotangents if g is not None)
        given = [filled(ap, 0, Type(like.dtype, like.shape)) if g is None else g for g in cotangents]
        return [g if wanted else None for g, wanted in zip(self._adjoint(ap, operands, *given), needed)]


def _rfft_adjoint(ap: Apply, operands: Any, real: Any, imag: Any) -> list[Any]:
    length = operands[0].shape[-1]
    weights = np.where(has_mirror(length), 0.5, 1).astype(real.dtype)
    return [ap(irfft, ap(mul, real, weights), ap(mul, imag, weights), odd=length % 2 == 1)]


def _irfft_adjoint(ap: Apply, _operands: Any, g: Any) -> list[Any]:
    weights = np.where(has_mirror(g.shape[-1]), 2, 1).astype(g.dtype)
    return [ap(mul, part, weights) for part in ap(rfft, g)]


fft: Primitive = routine(
    "fft",
    1,
    lambda real, imag: (_resized(real, _checked(real.shape[-1], real, imag)),) * 2,
    partial(transform, np),
    _Adjoint(lambda ap, _operands, real, imag: ap(fft, imag, real)[::-1]),
    Example(((2, 6), (2, 6)), {}),
    has_several_results=True,
)

rfft: Primitive = routine(
    "rfft",
    1,
    lambda x: (_resized(x, _checked(x.shape[-1], x) // 2 + 1),) * 2,
    partial(real_transform, np),
    _Adjoint(_rfft_adjoint),
    Example(((2, 6),), {}),
    Example(((5,),), {}),
    has_several_results=True,
)

irfft: Primitive = routine(
    "irfft",
    1,
    lambda real, imag, odd: _resized(real, _checked(signal_length(real.shape[-1], odd), real, imag)),
    partial(inverse_real_transform, np),
    _Adjoint(_irfft_adjoint),
    Example(((2, 4), (2, 4)), {"odd": False}),
    Example(((3,), (3,)), {"odd": True}),
    is_linear=True,
)

"""`np.fft` and `stagejit.scipy.fft`, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.fft
from harness import assert_close, compiled_modes, normal

import stagejit as sj
from stagejit.errors import UnsupportedError
from stagejit.scipy import fft

X = normal(3, 4, 5)
Z = X + 1j * normal(3, 4, 5, seed=1)
ONE_AXIS = [{}, {"n": 8, "axis": 0, "norm": "ortho"}, {"n": 3, "axis": -2, "norm": "forward"}]
SEVERAL_AXES = [{}, {"s": (2, 7), "axes": (2, 0), "norm": "ortho"}, {"s": (-1, 4), "axes": (0, 1), "norm": "forward"}]


def assert_same_transform(ours, theirs, options):
    # For a complex array SciPy ignores `orthogonalize`.
    takes_real = ours.__name__.startswith(("rfft", "ihfft")) or "orthogonalize" in options
    for x in (X, X.astype(np.float32), (X * 4).astype(int), *([] if takes_real else [Z, Z.astype(np.complex64)])):
        actual, expected = ours(sj.tensor(x), **options), theirs(x, **options)
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, 500 * np.finfo(expected.dtype).eps)


@pytest.mark.parametrize("name", [x for x in np.fft.__all__ if "freq" not in x and "shift" not in x])
def test_numpy_transforms(name):
    for options in SEVERAL_AXES if name[-1] in "2n" else ONE_AXIS:
        assert_same_transform(getattr(np.fft, name), getattr(np.fft, name), options)


@pytest.mark.parametrize("name", [x for x in fft.__all__ if x.rstrip("2n")[-3:] in ("fft", "dct", "dst")])
def test_scipy_transforms(name):
    variants = [{}] if "fft" in name else [*({"type": x} for x in (1, 2, 3, 4)), {"orthogonalize": True}]
    for options in SEVERAL_AXES if name[-1] in "2n" else ONE_AXIS:
        for variant in variants:
            assert_same_transform(getattr(fft, name), getattr(scipy.fft, name), options | variant)
    np.testing.assert_array_equal(getattr(fft, name)(X), getattr(scipy.fft, name)(X), strict=True)


def test_shifts_and_frequencies():
    for shift in (np.fft.fftshift, np.fft.ifftshift):
        for axes in (None, 0, (2, 1)):
            assert_close(shift(sj.tensor(Z), axes), shift(Z, axes))
    assert_close(np.fft.fftfreq(5, sj.tensor(0.5)), np.fft.fftfreq(5, 0.5))


@compiled_modes
@pytest.mark.parametrize(("dtype", "shape"), [(np.float64, (70, 19)), (np.float32, (900, 64)), (np.float64, (1,))])
def test_compiled_transforms(jit, dtype, shape):
    def transforms(x):
        spectrum = np.fft.rfft(x)
        return spectrum, np.fft.irfft(spectrum * (1 + 2j), shape[-1]), np.fft.ifft(spectrum), np.fft.fft(x[:0], 2).real

    x = normal(*shape).astype(dtype)
    for actual, expected in zip(jit(transforms)(sj.tensor(x)), transforms(x)):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, 500 * np.finfo(dtype).eps)


def test_bad_arguments():
    x = sj.tensor(X)
    for call in (lambda: np.fft.fft(x, 0), lambda: np.fft.fft(x, norm="unit"), lambda: np.fft.fftn(x, (2,), (0, 1))):
        with pytest.raises(ValueError, match=r"Invalid|different"):
            call()
    with pytest.raises(np.exceptions.AxisError):
        np.fft.fft(x, axis=3)
    with pytest.raises(ValueError, match="unique"):
        fft.fftn(x, axes=(0, 0))
    with pytest.raises(UnsupportedError, match="plan"):
        fft.fft(x, plan=object())

"""A file of format version 1 keeps its meaning, for the primitives whose results are packed or have attributes."""

from pathlib import Path

import numpy as np
import scipy.special
from harness import assert_close, hit

import stagejit as sj

FIXTURE = Path(__file__).parents[1] / "fixtures" / "version1_routines.sj"
ARGUMENTS = np.array([[4.0, 1.0, 0.5], [1.0, 3.0, -1.0], [0.5, -1.0, 2.0]]), np.array([0.7, 0.2, 1.9])


def stored(a, x):
    """What the file was saved from."""
    values, vectors = np.linalg.eigh(a)
    matrices = [values, vectors**2, np.linalg.eigvalsh(a), np.linalg.cholesky(a), np.linalg.solve(a, x)]
    numbers = [np.linalg.det(a), *np.linalg.slogdet(-a), np.linalg.norm(x), np.hypot(x, 2)]
    sequences = [np.cumsum(x), np.cumprod(x), np.sort(x), np.searchsorted(np.sort(x), x, "right")]
    special = [scipy.special.gammaln(x), scipy.special.digamma(x), scipy.special.erfc(x), np.sinc(x), x ** (x + 1)]
    return [*matrices, *numbers, *sequences, *special]


def test_the_stored_file_agrees_with_numpy():
    loaded = sj.load(FIXTURE)
    with hit(loaded):
        results = loaded(*ARGUMENTS)
    for actual, expected in zip(results, stored(*ARGUMENTS), strict=True):
        assert_close(actual, expected)

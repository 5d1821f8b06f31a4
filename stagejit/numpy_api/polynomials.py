"""Products, quotients and integrals of polynomials, whose coefficients start with the highest power."""

from typing import Any

import numpy as np

from stagejit.errors import UnsupportedError
from stagejit.numpy_api.arguments import as_array, as_tensor, floating
from stagejit.numpy_api.on_data import tensors_in
from stagejit.numpy_api.registry import implements


def _coefficients(*polynomials: Any) -> list[Any]:
    beside = next(tensors_in(polynomials))
    vectors = [np.atleast_1d(as_tensor(p, beside)) for p in polynomials]
    if any(p.ndim != 1 for p in vectors):
        raise ValueError("Polynomial must be 1d only.")
    return vectors


@implements(np.polymul)
def _polymul(a1: Any, a2: Any) -> Any:
    """Leading zeros are kept, as in JAX, since the derivatives by them would be lost."""
    return np.convolve(*_coefficients(a1, a2))


@implements(np.polydiv)
def _polydiv(u: Any, v: Any) -> Any:
    """The remainder keeps its leading zeros, as a product does."""
    u, v = map(floating, _coefficients(u, v))
    remainder, quotient = u.astype(np.result_type(u, v)), []
    while len(remainder) >= len(v):
        quotient.append(remainder[0] / v[0])
        remainder = remainder[1:] - quotient[-1] * np.pad(v[1:], (0, len(remainder) - len(v)))
    zero = np.zeros_like(remainder, shape=1)
    return np.stack(quotient) if quotient else zero, remainder if len(remainder) else zero


@implements(np.polyint)
def _polyint(p: Any, m: int = 1, k: Any = None) -> Any:
    if m < 0:
        raise ValueError("Order of integral must be positive (see polyder)")
    (p,), constants = _coefficients(p), np.atleast_1d(as_array(0.0 if k is None else k))
    if len(constants) != 1 and len(constants) < m:
        raise ValueError("k must be a scalar or a rank-1 array of length 1 or >m.")
    for order in range(m):
        p = np.concatenate([p / np.arange(len(p), 0, -1), constants[order % len(constants), None]])
    return p


@implements(np.poly)
def _poly(seq_of_zeros: Any) -> Any:
    roots = np.atleast_1d(floating(seq_of_zeros))
    if roots.ndim != 1:
        raise UnsupportedError("poly of a matrix is not supported; pass its eigenvalues")
    result = np.ones_like(roots, shape=1)
    for root in roots:
        result = np.pad(result, (0, 1)) - root * np.pad(result, (1, 0))
    return result

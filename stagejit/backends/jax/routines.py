"""The library routines, by name. Each takes `require`, and then its primitive's operands and attributes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve

from stagejit.ir.primitive import PRIMITIVES
from stagejit.ops.fourier import has_mirror, signal_length

Routine = Callable[..., Any]


def _in_float64(routine: Routine) -> Routine:
    """Makes a routine compute in float64 whatever its operands' dtype, as NumPy's linear algebra does."""

    def widened(require: Any, *matrices: Any, **attrs: Any) -> Any:
        results = routine(require, *[x.astype(np.float64) for x in matrices], **attrs)
        return jax.tree.map(lambda x: x.astype(matrices[0].dtype) if x.dtype.kind == "f" else x, results)

    return widened


def _pivots(factors: Any) -> Any:
    """The diagonal of an LU factorisation, negated at each row swap, so that its product is the determinant."""
    packed, swaps = factors
    diagonal = jnp.diagonal(packed, axis1=-2, axis2=-1)
    return jnp.where(swaps == jnp.arange(swaps.shape[-1]), diagonal, -diagonal)


def _solve(require: Any, a: Any, b: Any) -> Any:
    factors = lu_factor(a)
    require(_pivots(factors) != 0)
    return lu_solve(factors, b)


def _det(_require: Any, a: Any) -> Any:
    sign, logarithm = _slogdet(_require, a)
    product = _pivots(lu_factor(a)).prod(-1)
    return jnp.where(jnp.isfinite(product) & (product != 0), product, sign * jnp.exp(logarithm))


def _slogdet(_require: Any, a: Any) -> Any:
    pivots = _pivots(lu_factor(a))
    return jnp.sign(pivots).prod(-1), jnp.log(abs(pivots)).sum(-1)


def _cofactor_at_any_rank(a: Any) -> Any:
    left, values, right = jnp.linalg.svd(a)
    others = jnp.where(np.eye(a.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
    sign = jnp.sign(_det(None, left) * _det(None, right))
    return jnp.matmul(left * (sign[..., None] * others)[..., None, :], right, precision=lax.Precision.HIGHEST)


def _cofactor(_require: Any, a: Any) -> Any:
    """Computes `det(a) * inv(a).T` from one factorisation, so that even a tiny pivot cancels between the two."""
    factors = lu_factor(a)
    scale = _pivots(factors).prod(-1)[..., None, None]
    quick = scale * lu_solve(factors, jnp.broadcast_to(jnp.eye(a.shape[-1]), a.shape)).mT
    keep = ((abs(scale) > 1e-150) & (abs(scale) < 1e150)) | ~jnp.isfinite(a).all((-2, -1), keepdims=True)
    return lax.cond(
        keep.all(), lambda: quick, lambda: jnp.where(keep, quick, _cofactor_at_any_rank(jnp.where(keep, 0, a)))
    )


def _cholesky(require: Any, a: Any) -> Any:
    factor = lax.linalg.cholesky(a, symmetrize_input=False)
    require(~jnp.isnan(factor))
    return factor


def _eigh(require: Any, a: Any, lower: bool = True) -> Any:
    vectors, values = lax.linalg.eigh(a, lower=lower, symmetrize_input=False)
    require(~jnp.isnan(values))
    return values, vectors


def _triangular_solve(require: Any, a: Any, b: Any, lower: bool, transposed: bool, right: bool) -> Any:
    require(jnp.diagonal(a, axis1=-2, axis2=-1) != 0)
    return lax.linalg.triangular_solve(a, b, left_side=not right, lower=lower, transpose_a=transposed)


def _lu(_require: Any, a: Any) -> Any:
    (packed, swaps, _), (*batch, rows, columns) = lax.linalg.lu(a), a.shape
    unmoved = jnp.broadcast_to(np.arange(columns, rows, dtype=swaps.dtype), (*batch, rows - columns))
    return packed, jnp.concatenate([swaps, unmoved], -1)


def _pivot_order(require: Any, swaps: Any) -> Any:
    require((swaps >= 0) & (swaps < swaps.shape[-1]))
    return lax.linalg.lu_pivots_to_permutation(swaps, swaps.shape[-1])


def _qr(_require: Any, a: Any, full: bool) -> Any:
    q, r = lax.linalg.qr(a, full_matrices=full)
    return q, r[..., : a.shape[-1], :]


def _svd(require: Any, a: Any, full: bool = False, vectors: bool = True) -> Any:
    require(is_finite := jnp.isfinite(a))  # LAPACK may never return from an infinity
    results = lax.linalg.svd(jnp.where(is_finite, a, 0), full_matrices=full, compute_uv=vectors)
    require(~jnp.isnan(results[1] if vectors else results))
    return tuple(results) if vectors else results


def _on_host(name: str) -> Routine:
    """Calls back to the primitive's own evaluation, for a routine that XLA lacks on some devices."""

    def routine(require: Any, *operands: Any, **attrs: Any) -> Any:
        primitive = PRIMITIVES[name]
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in primitive.results(primitive.infer(*operands, **attrs))]

        # The callback's thread may have 64-bit types off, so the numbers cross as bytes.
        def evaluate(*given: Any) -> Any:
            arrays = [np.asarray(x).view(like.dtype)[..., 0] for x, like in zip(given, operands)]
            try:
                succeeded, results = True, primitive.results(primitive.evaluate(*arrays, **attrs))
            except np.linalg.LinAlgError:
                succeeded, results = False, [np.full(x.shape, np.nan, x.dtype) for x in types]
            return np.bool_(succeeded), [x[..., None].view(np.uint8) for x in results]

        as_bytes = [jax.ShapeDtypeStruct((*x.shape, x.dtype.itemsize), np.uint8) for x in types]
        succeeded, found = jax.pure_callback(
            evaluate,
            (jax.ShapeDtypeStruct((), bool), as_bytes),
            *[lax.bitcast_convert_type(x, np.uint8) for x in operands],
            vmap_method="sequential",
        )
        require(succeeded)
        results = tuple([lax.bitcast_convert_type(x, like.dtype) for x, like in zip(found, types)])
        return results if primitive.has_several_results else results[0]

    return routine


def _scan(scan: Any) -> Routine:
    return lambda _require, x: scan(x.astype(np.int64) if x.dtype.kind == "b" else x, x.ndim - 1).astype(x.dtype)


def _ranks(x: Any) -> Any:
    """Maps `x` to integers that sort in NumPy's order. XLA's comparisons on the CPU treat subnormal numbers as zero."""
    if x.dtype.kind != "f":
        return x
    bits = lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))
    most = np.iinfo(bits.dtype).max
    return jnp.where(jnp.isnan(x), most, jnp.where(bits < 0, -(bits & most), bits))


def _searchsorted(_require: Any, table: Any, keys: Any, right: bool) -> Any:
    search = partial(jnp.searchsorted, side="right" if right else "left")
    return jnp.vectorize(search, signature="(n),(k)->(k)")(_ranks(table), _ranks(keys)).astype(np.int64)


def _parts(spectrum: Any) -> Any:
    return spectrum.real, spectrum.imag


def _irfft(_require: Any, real: Any, imag: Any, odd: bool) -> Any:
    """On a GPU the result is undefined unless the frequencies that must be real are so."""
    length = signal_length(real.shape[-1], odd)
    spectrum = lax.complex(real, jnp.where(has_mirror(length), imag, 0))
    return jnp.fft.irfft(spectrum, length, norm="forward")


ROUTINES: dict[str, Routine] = {
    "solve": _in_float64(_solve),
    "det": _in_float64(_det),
    "slogdet": _in_float64(_slogdet),
    "cofactor": _in_float64(_cofactor),
    "cholesky": _in_float64(_cholesky),
    "eigh": _in_float64(_eigh),
    "eigh_upper": _in_float64(partial(_eigh, lower=False)),
    "eigvalsh": _in_float64(lambda require, a: _eigh(require, a)[0]),
    "triangular_solve": _in_float64(_triangular_solve),
    "lu": _in_float64(_lu),
    "pivot_order": _pivot_order,
    "qr": _in_float64(_qr),
    "svd": _in_float64(_svd),
    "svdvals": _in_float64(partial(_svd, vectors=False)),
    **{name: _on_host(name) for name in ("eig", "expm", "sqrtm", "sylvester", "banded_solve")},
    "cumsum": _scan(lax.cumsum),
    "cumprod": _scan(lax.cumprod),
    "argsort": lambda _require, x: jnp.argsort(_ranks(x), stable=True).astype(np.int64),
    "searchsorted": _searchsorted,
    "fft": lambda _require, real, imag: _parts(jnp.fft.fft(lax.complex(real, imag))),
    "rfft": lambda _require, x: _parts(jnp.fft.rfft(x)),
    "irfft": _irfft,
}

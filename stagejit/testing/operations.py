"""The operations that programs are made of, which run on ndarrays, on tensors and on JAX's arrays alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view

from stagejit.eager.tensor import Tensor


class Library(NamedTuple):
    xp: Any
    special: Any
    detach: Callable[[Any], Any]


NUMPY = Library(np, scipy.special, lambda x: x.detach() if isinstance(x, Tensor) else x)

# Each of these is finite everywhere and keeps values near 1, so that one tolerance serves every program.
UNARY: dict[str, Callable[..., Any]] = {
    "tanh": lambda lib, x: lib.xp.tanh(x),
    "sin": lambda lib, x: lib.xp.sin(x),
    "cos": lambda lib, x: lib.xp.cos(x),
    "expit": lambda lib, x: lib.special.expit(x),
    "erf": lambda lib, x: lib.special.erf(x),
    "gaussian": lambda lib, x: lib.xp.exp(-0.5 * x * x),
    "log": lambda lib, x: lib.xp.log(x * x + 1.5),
    "sqrt": lambda lib, x: lib.xp.sqrt(x**2 + 1),
    "cube": lambda lib, x: (x / 2) ** 3,
    "negate": lambda lib, x: -x,
    "times_one": lambda lib, x: x * 1,
    "affine": lambda lib, x: 0.75 * x - 0.125,
    "copy": lambda lib, x: x.copy(),
    "detach": lambda lib, x: lib.detach(x),
}
BINARY: dict[str, Callable[..., Any]] = {
    "add": lambda lib, x, y: x + y,
    "subtract": lambda lib, x, y: x - y,
    "multiply": lambda lib, x, y: x * y,
    "divide": lambda lib, x, y: x / (y * y + 1),
    "arctan2": lambda lib, x, y: lib.xp.arctan2(x, y * y + 1),
}
# The kinks are placed away from 0. Programs often hit 0 exactly, and libraries disagree on the derivative at a kink.
KINKED_UNARY: dict[str, Callable[..., Any]] = {
    "relu": lambda lib, x: lib.xp.maximum(x, 0.1),
    "abs": lambda lib, x: abs(x - 0.3),
    "mask": lambda lib, x: x * (x > 0.2),
    "count": lambda lib, x: x * lib.xp.sin((x > 0.2).sum().astype(x.dtype)),
    "choose": lambda lib, x: x.reshape(-1)[lib.xp.floor(x * 7.3 + 0.1234).astype("int64") % max(1, x.size)],
}
KINKED_BINARY: dict[str, Callable[..., Any]] = {
    "maximum": lambda lib, x, y: lib.xp.maximum(x, y + 0.01),
    "where": lambda lib, x, y: lib.xp.where(x > 0.2, x, y),
}


def _assign(lib: Library, x: Any, y: Any, key: Any) -> Any:
    if lib.xp is not np:
        return x.at[key].set(y.astype(x.dtype))
    result = x.copy()
    result[key] = y
    return result


def _windows(lib: Library, x: Any, axis: int, width: int) -> Any:
    if lib.xp is np:
        return sliding_window_view(x, width, axis)
    starts = np.arange(x.shape[axis] - width + 1)
    return lib.xp.stack([lib.xp.take(x, starts + offset, axis) for offset in range(width)], -1)


def _pool(lib: Library, x: Any, axes: tuple[int, ...], width: int, name: str) -> Any:
    for axis in axes:
        x = _windows(lib, x, axis, width)
    return getattr(lib.xp, name)(x, axis=tuple(range(-len(axes), 0)))


def _pad(lib: Library, x: Any, axis: int, widths: tuple[int, int], mode: str) -> Any:
    return lib.xp.pad(x, [widths if each == axis else (0, 0) for each in range(x.ndim)], mode)


# Each relates an element to its neighbours along an axis.
WINDOWED: dict[str, Callable[..., Any]] = {
    "windows": _windows,
    "pool": _pool,
    "pad": _pad,
    "diff": lambda lib, x, axis: lib.xp.diff(x, axis=axis) / 2,
    "roll": lambda lib, x, axis: lib.xp.roll(x, 1, axis),
    "cumsum": lambda lib, x, axis: lib.xp.cumsum(x, axis) / x.shape[axis],
}

# Each is smooth from 1 on. At 0 it is NaN or infinite, and so are its derivatives.
SINGULAR: dict[str, Callable[..., Any]] = {
    "log": lambda lib, x: lib.xp.log(x),
    "root": lambda lib, x: lib.xp.sqrt(x - 0.25),
    "quotient": lambda lib, x: lib.xp.sin(x) / x,
}
# Operations to put between such a function and the `where` that discards its NaNs. Each transforms both the
# function's result and the condition.
BEFORE_WHERE: dict[str, Callable[..., Any]] = {
    "nothing": lambda lib, value, is_sound, y: (value, is_sound),
    "arithmetic": lambda lib, value, is_sound, y: (lib.xp.sin(value * y), is_sound),
    "a movement": lambda lib, value, is_sound, y: (lib.xp.flip(value), lib.xp.flip(is_sound)),
    "a reduction": lambda lib, value, is_sound, y: (value.mean(-1, keepdims=True), is_sound.all(-1, keepdims=True)),
    "another where": lambda lib, value, is_sound, y: (lib.xp.where(y > 0.2, y, value), is_sound | (y > 0.2)),
}


def _nan_branch(lib: Library, x: Any, y: Any, name: str, between: str) -> Any:
    is_sound = x > -0.1
    argument = (x + 1.1) * is_sound
    if lib.xp is not np:  # JAX needs a second `where` to keep the NaNs out of its gradients
        argument = lib.xp.where(is_sound, argument, 1)
    with np.errstate(all="ignore"):
        value, is_sound = BEFORE_WHERE[between](lib, SINGULAR[name](lib, argument), is_sound, y)
    return lib.xp.where(is_sound, value, y)


def _gram(lib: Library, x: Any, diagonal: Any = 1) -> Any:
    """A matrix for the columns of `x` whose eigenvalues lie between 0 and 1/2, plus a diagonal."""
    bounded, (rows, columns) = lib.xp.tanh(x), x.shape[-2:]
    return bounded.mT @ bounded / (2 * rows * columns) + (np.eye(columns) * diagonal).astype(x.dtype)


def _separated(lib: Library, x: Any) -> Any:
    return _gram(lib, x, np.arange(x.shape[-1]) - 1)


def _solve(lib: Library, x: Any) -> Any:
    gram = _gram(lib, x)
    return lib.xp.linalg.solve(gram + lib.xp.triu(gram, 1) / 2, x.mT).mT


def _top_eigenpair(lib: Library, x: Any) -> Any:
    """Of `I + outer(u, u)`, whose other eigenvalues are all 1. JAX can't differentiate that, and takes the formula."""
    u = (1 + lib.xp.tanh(x) / 2) / 2
    if lib.xp is not np:
        length = (u * u).sum(-1, keepdims=True)
        return (1 + length) * u * u / length
    values, vectors = np.linalg.eigh(np.eye(x.shape[-1], dtype=x.dtype) + u[..., None] * u[..., None, :])
    return values[..., -1:] * vectors[..., -1] ** 2


# Each makes well-conditioned matrices from the last two axes.
LINEAR_ALGEBRA: dict[str, Callable[..., Any]] = {
    "solve": _solve,
    "inv": lambda lib, x: lib.xp.linalg.inv(_gram(lib, x)),
    "det": lambda lib, x: lib.xp.linalg.det(_gram(lib, x)),
    "slogdet": lambda lib, x: lib.xp.linalg.slogdet(_gram(lib, x))[1],
    "cholesky": lambda lib, x: lib.xp.linalg.cholesky(_gram(lib, x)),
    "eigvalsh": lambda lib, x: lib.xp.sin(lib.xp.linalg.eigvalsh(_separated(lib, x))),
    "eigh": lambda lib, x: lib.xp.linalg.eigh(_separated(lib, x), "U")[1] ** 2,
    "top_eigenpair": _top_eigenpair,
}

OPERATIONS: dict[str, Callable[..., Any]] = {
    **UNARY,
    **BINARY,
    **KINKED_UNARY,
    **KINKED_BINARY,
    **WINDOWED,
    **LINEAR_ALGEBRA,
    "nan_branch": _nan_branch,
    "cast": lambda lib, x, dtype: x.astype(dtype),
    "constant": lambda lib, x, seed: x * np.random.default_rng(seed).uniform(-1, 1, x.shape[-1:]).astype(x.dtype),
    "ones": lambda lib, x: lib.xp.ones_like(x),
    "scale": lambda lib, x, factor: x * factor,
    "reduce": lambda lib, x, name, axis, keepdims: getattr(lib.xp, name)(x, axis=axis, keepdims=keepdims),
    "matmul": lambda lib, x, y: x @ y,
    "transpose": lambda lib, x, axes: lib.xp.transpose(x, axes),
    "reshape": lambda lib, x, shape: x.reshape(shape),
    "broadcast": lambda lib, x, shape: lib.xp.broadcast_to(x, shape),
    "slice": lambda lib, x, key: x[key],
    "assign": _assign,
    "split": lambda lib, x, at, axis, piece: lib.xp.split(x, [at], axis)[piece],
    "concatenate": lambda lib, *parts, axis: lib.xp.concatenate(parts, axis),
    "gather": lambda lib, x, axis, shape, seed: x[
        (slice(None),) * axis + (np.random.default_rng(seed).integers(-x.shape[axis], x.shape[axis], shape),)
    ],
}

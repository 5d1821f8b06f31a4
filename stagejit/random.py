"""Random tensors. A compiled function draws them anew on each call, in the order that its Python would."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import scipy.special

from stagejit.eager.draws import Draw
from stagejit.eager.dynamic import Dynamic, as_size, current
from stagejit.eager.interception import in_compiled_function, innermost, is_tracing
from stagejit.eager.tensor import Tensor, as_supported_array, shape_of
from stagejit.errors import UnsupportedError
from stagejit.ir.types import Shape, broadcast_shapes
from stagejit.numpy_api.arguments import as_array, has_gradient, holds_tensor
from stagejit.numpy_api.shapes import as_sizes
from stagejit.quantiles import at_fixed_quantile
from stagejit.tracing.records import NeedsEagerError

__all__ = ["Generator", "default_generator", "default_rng", "manual_seed", "seed"]

# While `verify` runs, this seed replaces the system's entropy, so that an unseeded generator repeats its draws.
FALLBACK_SEED: ContextVar[int | None] = ContextVar("fallback_seed", default=None)

_NOTHING = np.zeros((), bool)  # a trace records seeding as an input, which must have some value


def _stream_for(seed: Any) -> np.random.Generator:
    return np.random.default_rng(FALLBACK_SEED.get() if seed is None else seed)


def _shape(size: Any, *parameters: Any) -> Shape:
    shapes = [() if type(x) is Dynamic else shape_of(x) for x in parameters]
    if size is None:
        return broadcast_shapes((), *shapes)
    is_sequence = isinstance(size, tuple | list) or (isinstance(size, np.ndarray) and size.ndim > 0)
    shape = as_sizes(size if is_sequence else [size])
    if broadcast_shapes(shape, *shapes) != shape:
        raise ValueError(f"the size {current(shape)} is not compatible with the parameters' shapes")
    return shape


def _joined(parameter: Any) -> Any:
    """A list that holds tensors as one tensor, so that it keeps their gradients."""
    return as_array(parameter) if holds_tensor(parameter) else parameter


def _frozen(value: Any) -> Any:
    """A copy of a parameter that each replay can pass to NumPy again. In a trace, a tensor's values are guarded."""
    if isinstance(value, Tensor):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def _repeated(stream: np.random.Generator, count: int, method: Callable[..., Any], arguments: Any) -> np.ndarray:
    """Stacks `count` draws. One is made even for an empty batch, to learn the shape and the dtype."""
    return np.stack([method(stream, *arguments) for _ in range(count or 1)])[:count]


class Generator:
    """NumPy's `Generator`, with the same streams, but giving tensors. Make one with `default_rng`."""

    def __init__(self, seed: Any = None) -> None:
        seed = _frozen(seed)
        self._stream = _stream_for(current(seed))
        self._calls: threading.local | None = None
        if in_compiled_function():
            # Eagerly, each call of the function would make a new generator. So each replay restarts the stream, and
            # each thread has its own.
            self._calls = threading.local()
            innermost().host_input(self._start_stream, (seed,), (), self)

    def _start_stream(self, seed: Any) -> np.ndarray:
        self._stream = stream = _stream_for(seed)
        if self._calls is not None:
            self._calls.stream = stream
        return _NOTHING

    @property
    def _numpy(self) -> np.random.Generator:
        return self._stream if self._calls is None else getattr(self._calls, "stream", self._stream)

    def get_state(self) -> Any:
        return self._numpy.bit_generator.state

    def set_state(self, state: Any) -> None:
        if is_tracing():
            raise NeedsEagerError("it sets a random generator's state; seeding it would compile")
        self._numpy.bit_generator.state = state

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self._numpy,)

    def _sample(self, method: Callable[..., Any], *arguments: Any) -> np.ndarray:
        return as_supported_array(method(self._numpy, *arguments))

    def _stacked(self, method: Callable[..., Any], shape: Shape, *arguments: Any) -> Draw:
        def batched(count: int) -> Draw:
            return self._stacked(_repeated, (count, *shape), count, method, arguments)

        return Draw(self, method, arguments, shape, batched)

    def _sized(self, name: str, parameters: tuple[Any, ...], shape: Shape, options: tuple[Any, ...]) -> Draw:
        def batched(count: int) -> Draw:
            return self._sized(name, parameters, (count, *shape), options)

        # For narrow integers NumPy splits a word among several elements, and drops what is left at the end of a call.
        method, is_flat = getattr(np.random.Generator, name), name != "integers"
        return Draw(self, method, (*parameters, shape, *options), shape, batched, is_flat)

    def _draw(self, method: Callable[..., Any], shape: Shape, *arguments: Any) -> Tensor:
        """A draw whose elements depend on each other, so that `vmap` must call the method once for each example."""
        return innermost().draw(self._stacked(method, shape, *arguments))

    def _distribution(self, name: str, parameters: tuple[Any, ...], size: Any, *options: Any) -> Tensor:
        """A draw of independent elements, for which `vmap` only has to ask for a larger size."""
        shape = _shape(size, *parameters)
        return innermost().draw(self._sized(name, _frozen(parameters), shape, options))

    def random(self, size: Any = None, dtype: Any = np.float64) -> Tensor:
        return self._distribution("random", (), size, dtype)

    def standard_normal(self, size: Any = None, dtype: Any = np.float64) -> Tensor:
        return self._distribution("standard_normal", (), size, dtype)

    def standard_exponential(self, size: Any = None, dtype: Any = np.float64) -> Tensor:
        return self._distribution("standard_exponential", (), size, dtype)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Tensor:
        """Differentiable by bounds that are tensors."""
        low, high = _joined(low), _joined(high)
        if isinstance(low, Tensor) or isinstance(high, Tensor):
            return low + np.subtract(high, low) * self.random(_shape(size, low, high))
        return self._distribution("uniform", (low, high), size)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Tensor:
        """Differentiable by parameters that are tensors."""
        loc, scale = _joined(loc), _joined(scale)
        if isinstance(loc, Tensor) or isinstance(scale, Tensor):
            return loc + scale * self.standard_normal(_shape(size, loc, scale))
        return self._distribution("normal", (loc, scale), size)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Tensor:
        """Differentiable by a scale that is a tensor."""
        if isinstance(scale := _joined(scale), Tensor):
            return scale * self.standard_exponential(_shape(size, scale))
        return self._distribution("exponential", (scale,), size)

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False
    ) -> Tensor:
        return self._distribution("integers", (low, high), size, dtype, endpoint)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Tensor:
        return self._distribution("binomial", (n, p), size)

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Tensor:
        return self._distribution("poisson", (lam,), size)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Tensor:
        """Differentiable by parameters that are tensors."""
        shape, scale = _joined(shape), _joined(scale)
        if isinstance(scale, Tensor) or has_gradient(shape):
            size = _shape(size, shape, scale)
            return np.multiply(scale, self._reparametrised("standard_gamma", scipy.special.gammainc, (shape,), size))
        return self._distribution("gamma", (shape, scale), size)

    def beta(self, a: Any, b: Any, size: Any = None) -> Tensor:
        """Differentiable by parameters that are tensors."""
        return self._reparametrised("beta", scipy.special.betainc, (_joined(a), _joined(b)), size)

    def _reparametrised(self, name: str, cdf: Callable[..., Any], parameters: tuple[Any, ...], size: Any) -> Any:
        """A draw whose derivatives are those of the inverse of `cdf`, which takes the parameters first."""
        sample = self._distribution(name, tuple(x.detach() if has_gradient(x) else x for x in parameters), size)
        if not any(map(has_gradient, parameters)):
            return sample
        return at_fixed_quantile(sample, cdf, parameters)

    def multivariate_normal(
        self,
        mean: Any,
        cov: Any,
        size: Any = None,
        check_valid: str = "warn",
        tol: float = 1e-8,
        *,
        method: str = "svd",
    ) -> Tensor:
        """Differentiable by a mean that is a tensor and, with `method="cholesky"`, by the covariance too."""
        mean, cov, leading = as_array(mean), as_array(cov), _shape(size)
        if mean.ndim != 1 or cov.shape != 2 * mean.shape:
            raise ValueError(f"mean must be a vector and cov a matrix of its size, not {mean.shape} and {cov.shape}")
        shape = (*leading, *shape_of(mean))
        if isinstance(cov, Tensor) and method == "cholesky":
            return mean + self.standard_normal(shape) @ np.linalg.cholesky(cov).T
        if has_gradient(cov):
            raise UnsupportedError(
                'there is no derivative by the covariance of a draw whose method is not "cholesky"; '
                "detach the tensor if none is wanted"
            )
        return mean + self._draw(_centred_normal, shape, _frozen(cov), leading, check_valid, tol, method)

    def permutation(self, x: Any) -> Tensor:
        """The integers below `x`, or the rows of an array, in random order."""
        rows, count = _population(x)
        order = self._draw(np.random.Generator.permutation, (count,), count)
        return order if rows is None else rows[order]

    def choice(self, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Tensor:
        """A sample of the integers below `a`, or of the rows of an array."""
        (rows, count), shape = _population(a), _shape(size)
        chosen = self._draw(np.random.Generator.choice, shape, count, shape, replace, _frozen(p))
        return chosen if rows is None else rows[chosen]


def _centred_normal(stream: np.random.Generator, cov: Any, size: Any, check_valid: Any, tol: float, method: Any) -> Any:
    return stream.multivariate_normal(np.zeros(len(cov)), cov, size, check_valid, tol, method=method)


def _population(x: Any) -> tuple[Tensor | None, Any]:
    """The rows to choose from, or None if `x` is just a count, and how many there are."""
    x = _joined(x)
    if type(x) is Dynamic or not shape_of(x):
        return None, as_size(x)
    return x if isinstance(x, Tensor) else Tensor(x), shape_of(x)[0]


default_generator = Generator()


def default_rng(seed: Any = None) -> Generator:
    """A generator that draws what `np.random.default_rng(seed)` would."""
    return seed if isinstance(seed, Generator) else Generator(seed)


def seed(seed: int) -> Generator:
    """Restarts `default_generator`, which initialises layers and draws `Dropout`'s masks, and returns it."""
    seed = seed if type(seed) is Dynamic else operator.index(seed)
    if in_compiled_function():
        innermost().host_input(default_generator._start_stream, (seed,), (), default_generator)
    else:
        default_generator._start_stream(current(seed))
    return default_generator


manual_seed = seed

"""JAX's arrays on the eager tape. Each operation is a stage of one node, so it computes as compiled code does."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from stagejit.backends.jax.executable import Jitted
from stagejit.backends.jax.precision import check_x64
from stagejit.errors import DeviceError
from stagejit.ir.graph import GraphBuilder
from stagejit.ir.primitive import Primitive, with_typed_numbers
from stagejit.ir.types import FLOAT64, Type


@lru_cache(maxsize=4096)
def _operation(primitive: Primitive, types: tuple[Type, ...], attrs: tuple[tuple[str, Any], ...]) -> Jitted:
    builder = GraphBuilder()
    return Jitted(builder.finish(primitive.results(builder(primitive, *map(builder.input, types), **dict(attrs)))))


class _JaxLibrary:
    backend = "jax"
    mixes_with_host = True

    def owns(self, value: Any) -> bool:
        """Whether `value` is a concrete JAX array. A tracer is not, nor is a random key, which has no NumPy dtype."""
        is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
        return is_concrete and isinstance(value.dtype, np.dtype)

    def device_of(self, array: Any) -> str:
        """All of JAX's devices count as one, since JAX itself keeps track of where an array's shards are."""
        return "jax"

    def evaluate(self, primitive: Primitive, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        arrays = with_typed_numbers(operands)
        types = tuple([Type(x.dtype, x.shape) for x in arrays])
        results = _operation(primitive, types, tuple(attrs.items()))(arrays)
        check_x64(any(x.dtype == FLOAT64 and x.ndim > 0 for x in results))
        return tuple(results) if primitive.has_several_results else results[0]

    def from_host(self, array: np.ndarray, device: str) -> Any:
        check_x64(array.dtype == FLOAT64)
        if device != "jax":
            raise DeviceError(
                f"there is no device {device!r}; use 'jax', and jax.device_put to choose among its devices"
            )
        with jax.enable_x64(True), jax.core.eval_context():
            return jax.device_put(np.array(array))

    def to_host(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def laid_out_like(self, array: Any, other: Any) -> Any:
        if not other.committed or array.shape != other.shape or array.sharding == other.sharding:
            return array
        with jax.enable_x64(True), jax.core.eval_context():
            return jax.device_put(array, other.sharding)

    def copy(self, array: Any) -> Any:
        return array


LIBRARY = _JaxLibrary()

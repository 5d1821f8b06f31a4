"""Without its x64 mode JAX narrows 64-bit types silently. Here that is exact, or it raises."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stagejit.errors import UnsupportedError
from stagejit.ir.graph import Graph
from stagejit.ir.types import FLOAT64

_TURN_ON = "jax.config.update('jax_enable_x64', True) or JAX_ENABLE_X64=1"


def check_x64(needed: bool) -> None:
    if needed and not jax.config.jax_enable_x64:
        raise UnsupportedError(f"float64 needs JAX's x64 mode. Use float32, or turn that mode on with {_TURN_ON}")


def needs_x64(graph: Graph, results: int) -> bool:
    """Whether a stage would exchange float64 data with the user's JAX code, which needs x64 mode to hold it.

    Values inside a stage don't count, since they are always exact. Nor does a float64 scalar beside float32 results,
    such as a count of steps.
    """
    given, dtypes = graph.inputs if graph.stage == 0 else (), {x.dtype for x in graph.outputs[:results]}
    has_array = any(x.dtype == FLOAT64 and x.shape for x in (*given, *graph.outputs[:results]))
    return has_array or (FLOAT64 in dtypes and np.dtype(np.float32) not in dtypes)


def narrowed(array: Any) -> Any:
    """`array` in a dtype that the user's JAX code can hold."""
    if not isinstance(array.dtype, np.dtype):
        raise UnsupportedError(f"dtype {array.dtype} is not supported; draw the numbers in JAX, and pass those")
    check_x64(array.dtype == FLOAT64)
    if (dtype := jax.dtypes.canonicalize_dtype(array.dtype)) == array.dtype:
        return array
    if ((result := np.asarray(array).astype(dtype)) != np.asarray(array)).any():
        raise OverflowError(f"these integers don't fit {dtype}, so they need JAX's x64 mode: {_TURN_ON}")
    return result


def as_jax(value: Any) -> Any:
    """Converts `value` to a JAX array. An ndarray is copied, since JAX may read it after the call returns."""
    if type(value) is not float:
        value = narrowed(value)
    return value if isinstance(value, jax.Array) else jnp.array(value)

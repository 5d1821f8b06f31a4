"""Without its x64 mode JAX narrows 64-bit types silently. Here that is exact, or it raises."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stagejit.errors import UnsupportedError
from stagejit.ir.graph import Graph
from stagejit.ir.types import FLOAT64

_TURN_ON = "jax.config.update('jax_enable_x64', True) or JAX_ENABLE_X64=1"


def check_precision(dtypes: Iterable[np.dtype]) -> None:
    if not jax.config.jax_enable_x64 and any(dtype == FLOAT64 for dtype in dtypes):
        raise UnsupportedError(f"float64 needs JAX's x64 mode. Use float32, or turn that mode on with {_TURN_ON}")


def dtypes_in(graph: Graph) -> set[np.dtype]:
    return {x.dtype for x in (*graph.inputs, *graph.outputs, *(node.output for node in graph.nodes))}


def narrowed(array: Any) -> Any:
    """`array` in a dtype that the user's JAX code can hold."""
    check_precision([array.dtype])
    if (dtype := jax.dtypes.canonicalize_dtype(array.dtype)) == array.dtype:
        return array
    if ((result := np.asarray(array).astype(dtype)) != np.asarray(array)).any():
        raise OverflowError(f"these integers don't fit {dtype}, so they need JAX's x64 mode: {_TURN_ON}")
    return result


def as_jax(value: Any) -> Any:
    """An ndarray is copied, since JAX may read it later."""
    if type(value) is not float:
        value = narrowed(value)
    return value if isinstance(value, jax.Array) else jnp.array(value)

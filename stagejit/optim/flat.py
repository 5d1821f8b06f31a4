"""Several arrays as one vector."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stagejit.eager.handle import read
from stagejit.eager.interception import is_intercepted
from stagejit.eager.tensor import Tensor


def bare(x: Any) -> Any:
    """In eager code on the host, the tensor's ndarray, which is much cheaper to slice but has no gradient."""
    is_host = isinstance(x, Tensor) and not is_intercepted() and isinstance(read(x).data, np.ndarray)
    return read(x).data if is_host else x


def joined(arrays: Sequence[Any]) -> Tensor:
    """The arrays, flattened and concatenated, as a new leaf."""
    return Tensor(np.concatenate([bare(x).reshape(-1) for x in arrays]))


def pieces(vector: Any, like: Sequence[Any]) -> Iterator[Any]:
    """Undoes `joined`, except that the pieces keep the vector's dtype. They are views of it."""
    start = 0
    for shape in (x.shape for x in like):
        stop = start + math.prod(shape)
        yield vector[start:stop].reshape(shape)
        start = stop

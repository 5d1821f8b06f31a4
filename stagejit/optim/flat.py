"""Several arrays as one vector."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stagejit.eager.handle import read
from stagejit.eager.interception import is_intercepted
from stagejit.eager.tensor import Tensor


def bare(x: Any) -> Any:
    """A host tensor's ndarray, whose views are much cheaper. No gradient passes through it."""
    is_host = isinstance(x, Tensor) and not is_intercepted() and isinstance(read(x).data, np.ndarray)
    return read(x).data if is_host else x


def joined(arrays: Sequence[Any]) -> Tensor:
    """A new leaf."""
    return Tensor(np.concatenate([bare(x).reshape(-1) for x in arrays]))


def pieces(vector: Any, like: Sequence[Any]) -> Iterator[Any]:
    """Undoes `joined`, but for the dtypes. The pieces are views."""
    start = 0
    for shape in (x.shape for x in like):
        stop = start + math.prod(shape)
        yield vector[start:stop].reshape(shape)
        start = stop

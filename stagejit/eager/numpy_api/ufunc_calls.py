"""Calls of a ufunc that have keywords, or that go through one of its methods."""

from typing import Any

import numpy as np

from stagejit.eager.tensor import IMPLEMENTATIONS, store
from stagejit.errors import UnsupportedError


def _call(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    out = kwargs.pop("out", None)
    implementation = IMPLEMENTATIONS.get(ufunc if method == "__call__" else (ufunc, method))
    if implementation is None or (kwargs and method == "__call__"):
        name = ufunc.__name__ + ("" if method == "__call__" else f".{method}")
        what = f"the argument {', '.join(kwargs)} of {name}" if implementation else f"the ufunc {name}"
        raise UnsupportedError(f"{what} is not supported on stagejit tensors")
    if out is not None and len(out) > 1:
        raise UnsupportedError(f"the argument out of {ufunc.__name__} is not supported on stagejit tensors")
    result = implementation(*inputs, **kwargs)
    return result if out is None else store(out[0], result, ufunc)


IMPLEMENTATIONS["ufunc"] = _call

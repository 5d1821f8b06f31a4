"""Checks of the layers' arguments, and their initial values."""

import operator
from typing import Any

import numpy as np

from stagejit.eager.tensor import Tensor
from stagejit.errors import UnsupportedError
from stagejit.nn.parameter import Parameter
from stagejit.random import default_generator


def refuse(layer: object, **given: Any) -> None:
    """Raises `UnsupportedError` if any of these arguments, which PyTorch has and the layer lacks, is set."""
    for name, is_set in given.items():
        if is_set:
            raise UnsupportedError(f"the argument {name} of {type(layer).__name__} is not supported")


def parameter_dtype(layer: object, device: Any, dtype: Any) -> np.dtype:
    refuse(layer, device=device not in (None, "cpu"))
    return np.dtype(np.float32 if dtype is None else dtype)


def pair(name: str, value: Any, least: int) -> tuple[int, int]:
    sizes = tuple(map(operator.index, value if isinstance(value, tuple | list) else (value, value)))
    if len(sizes) != 2 or min(sizes) < least:
        raise ValueError(f"{name} must be one or two integers of at least {least}, not {value!r}")
    return sizes[0], sizes[1]


def uniform_parameter(shape: tuple[int, ...], fan_in: int, dtype: np.dtype) -> Tensor:
    bound = fan_in**-0.5 if fan_in > 0 else 0.0
    values = default_generator.uniform(-bound, bound, shape)
    if dtype.kind == "c":  # as in PyTorch, both parts are drawn
        values = values + 1j * default_generator.uniform(-bound, bound, shape)
    return Parameter(values.astype(dtype))


def as_tensor(x: Any) -> Any:
    return x if isinstance(x, Tensor) else Tensor(x)


def check_input(layer: object, x: Any, ranks: tuple[int, ...], axis: int = 0, size: int | None = None) -> None:
    name = type(layer).__name__
    if x.ndim not in ranks:
        raise ValueError(f"{name} expects an input of {' or '.join(map(str, ranks))} dimensions, not {x.ndim}")
    if size is not None and x.shape[axis] != size:
        raise ValueError(f"{name} expects size {size} along axis {axis}, but got the shape {x.shape}")

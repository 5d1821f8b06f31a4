"""Layers without parameters that keep their input's shape."""

from typing import Any

import numpy as np
from scipy.special import expit

from stagejit import special
from stagejit.eager.tensor import Tensor
from stagejit.nn.arguments import as_tensor
from stagejit.nn.module import Module
from stagejit.random import default_generator


def log_softmax(x: Any, dim: int = -1) -> Tensor:
    """`x - log(sum(exp(x)))` along the axis `dim`, without overflow."""
    return special.log_softmax(as_tensor(x), dim)


def dropout(x: Any, p: float) -> Any:
    # The draws are float32 whatever the dtype of `x`, so that casting a module doesn't change its masks.
    kept = default_generator.random(x.shape, np.float32).to(x.device) >= p
    return x * (kept.astype(x.dtype) * (1 / (1 - p) if p < 1 else 0.0))


def checked_probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability must be between 0 and 1, not {p}")
    return float(p)


def _delivered(x: Any, result: Any, inplace: bool) -> Any:
    if not inplace:
        return result
    x[...] = result
    return x


class ReLU(Module):
    """Its slope at 0 is 0, and NaN passes through."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Any) -> Tensor:
        value = as_tensor(x)
        return _delivered(x, np.where(value <= 0, 0, value), self.inplace)


class SiLU(Module):
    """`x * sigmoid(x)`."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Any) -> Tensor:
        return _delivered(x, x * expit(as_tensor(x)), self.inplace)


class Tanh(Module):
    """`tanh(x)`."""

    def forward(self, x: Any) -> Tensor:
        return np.tanh(as_tensor(x))


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`."""

    def forward(self, x: Any) -> Tensor:
        return expit(as_tensor(x))


class Softplus(Module):
    """`log(1 + exp(beta * x)) / beta`, and just `x` where `beta * x` is above `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Any) -> Any:
        scaled = as_tensor(x) * self.beta
        return np.where(scaled > self.threshold, x, np.logaddexp(0, scaled) / self.beta)


class LogSoftmax(Module):
    """`log_softmax` along `dim`."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, x: Any) -> Tensor:
        implied = 0 if np.ndim(x) in (0, 1, 3) else 1  # PyTorch's choice
        return log_softmax(x, implied if self.dim is None else self.dim)


class Dropout(Module):
    """In training, zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = checked_probability(p), inplace

    def forward(self, x: Any) -> Tensor:
        if not self.training or self.p == 0:
            return as_tensor(x)
        return _delivered(x, dropout(as_tensor(x), self.p), self.inplace)

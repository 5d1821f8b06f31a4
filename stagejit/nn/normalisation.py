"""Batch and layer normalisation. The statistics are ordinary nodes, so derivatives of every order see them."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from stagejit.eager.context import no_grad
from stagejit.eager.tensor import Tensor
from stagejit.nn.arguments import as_tensor, check_input, parameter_dtype
from stagejit.nn.module import Module
from stagejit.nn.parameter import Parameter


def moments(x: Any, axes: tuple[int, ...]) -> tuple[Any, Any]:
    mean = x.mean(axes, keepdims=True)
    return mean, np.square(x - mean).mean(axes, keepdims=True)


class BatchNorm(Module):
    """Normalises each channel, along axis 1, of an input with any number of further axes."""

    _ranks: ClassVar[tuple[int, ...]] = (2, 3, 4, 5)
    weight: Tensor | None
    bias: Tensor | None
    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        dtype = parameter_dtype(self, device, dtype)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        ones, zeros = np.ones(num_features, dtype), np.zeros(num_features, dtype)
        self.weight, self.bias = (Parameter(ones), Parameter(zeros)) if affine else (None, None)
        for name, value in (("running_mean", zeros), ("running_var", ones), ("num_batches_tracked", 0)):
            self.register_buffer(name, value if track_running_stats else None)

    def forward(self, x: Any) -> Tensor:
        x = as_tensor(x)
        check_input(self, x, self._ranks, 1, self.num_features)
        channels = (self.num_features, *[1] * (x.ndim - 2))
        if self.training or self.running_mean is None:
            count = math.prod((x.shape[0], *x.shape[2:]))
            if count < 2:
                raise ValueError(f"batch statistics need more than 1 value per channel, but the shape is {x.shape}")
            mean, variance = moments(x, (0, *range(2, x.ndim)))
            if self.training and self.track_running_stats and self.running_mean is not None:
                self._track(mean, variance, count)
        else:
            mean, variance = self.running_mean.reshape(channels), self.running_var.reshape(channels)
        y = (x - mean) * (1 / np.sqrt(variance + self.eps))
        y = y if self.weight is None else y * self.weight.reshape(channels)
        return y if self.bias is None else y + self.bias.reshape(channels)

    def _track(self, mean: Any, variance: Any, count: int) -> None:
        with no_grad():
            self.num_batches_tracked += 1
            rate = 1 / self.num_batches_tracked.astype(mean.dtype) if self.momentum is None else self.momentum
            unbiased = variance * (count / (count - 1))
            for running, batch in ((self.running_mean, mean), (self.running_var, unbiased)):
                running[...] = (1 - rate) * running + rate * batch.reshape(-1)


class BatchNorm1d(BatchNorm):
    """For inputs of shape (N, C) or (N, C, L)."""

    _ranks = (2, 3)


class BatchNorm2d(BatchNorm):
    """For inputs of shape (N, C, H, W)."""

    _ranks = (4,)


class LayerNorm(Module):
    """Normalises over the last axes, whose sizes are `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        ones = np.ones(normalized_shape, parameter_dtype(self, device, dtype))
        self.normalized_shape, self.eps, self.elementwise_affine = ones.shape, eps, elementwise_affine
        self.weight = Parameter(ones) if elementwise_affine else None
        self.bias = Parameter(np.zeros_like(ones)) if elementwise_affine and bias else None

    def forward(self, x: Any) -> Tensor:
        x, rank = as_tensor(x), len(self.normalized_shape)
        if x.shape[-rank:] != self.normalized_shape:
            raise ValueError(f"LayerNorm expects a shape that ends in {self.normalized_shape}, but got {x.shape}")
        mean, variance = moments(x, tuple(range(-rank, 0)))
        y = (x - mean) * (1 / np.sqrt(variance + self.eps))
        y = y if self.weight is None else y * self.weight
        return y if self.bias is None else y + self.bias

"""Dense layers, look-up tables and reshaping."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from stagejit.eager.tensor import Tensor
from stagejit.nn.arguments import as_tensor, parameter_dtype, refuse, uniform_parameter
from stagejit.nn.module import Module
from stagejit.nn.parameter import Parameter
from stagejit.random import default_generator


def affine(x: Any, weight: Tensor, bias: Tensor | None) -> Any:
    product = x @ weight.T
    return product if bias is None else product + bias


class Linear(Module):
    """`x @ weight.T + bias`."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        dtype = parameter_dtype(self, device, dtype)
        self.in_features, self.out_features = in_features, out_features
        self.weight = uniform_parameter((out_features, in_features), in_features, dtype)
        self.bias = uniform_parameter((out_features,), in_features, dtype) if bias else None

    def forward(self, x: Any) -> Tensor:
        return affine(x, self.weight, self.bias)


class Embedding(Module):
    """The rows of `weight` at integer indices. The row `padding_idx` starts as zeros and gets no gradient."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        refuse(self, max_norm=max_norm is not None, norm_type=norm_type != 2, scale_grad_by_freq=scale_grad_by_freq)
        refuse(self, sparse=sparse)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else range(num_embeddings)[padding_idx]
        weight = default_generator.standard_normal((num_embeddings, embedding_dim))
        if padding_idx is not None:
            weight[padding_idx] = 0
        self.weight = Parameter(weight.astype(parameter_dtype(self, device, dtype)))

    def forward(self, indices: Any) -> Tensor:
        indices = as_tensor(indices)
        if indices.dtype.kind not in "iu":
            raise TypeError(f"Embedding expects integer indices, not {indices.dtype}")
        rows = self.weight[indices]
        if self.padding_idx is None:
            return rows
        is_padding = (indices == self.padding_idx) | (indices == self.padding_idx - self.num_embeddings)
        padded: Any = np.where(is_padding[..., None], rows.detach(), rows)
        return padded


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Any) -> Tensor:
        x = as_tensor(x)
        start, end = (normalize_axis_index(axis, max(x.ndim, 1)) for axis in (self.start_dim, self.end_dim))
        if start > end:
            raise ValueError(f"start_dim {self.start_dim} comes after end_dim {self.end_dim}")
        return x.reshape((*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :]))

"""Normalisation and attention. The statistics are ordinary nodes, so every order of derivative includes them."""

import math
from typing import Any

import numpy as np

from stagejit.eager.tensor import shape_of
from stagejit.interop.torch.operators.reductions import count_of, softmax
from stagejit.interop.torch.operators.table import full, lowers, positions, require
from stagejit.ir.types import Type
from stagejit.nn.normalisation import moments


def _affine(x: Any, weight: Any, bias: Any, shape: Any = None) -> Any:
    require(all(y is None or y.dtype == x.dtype for y in (weight, bias)), "a parameter of another dtype")
    x = x if weight is None else x * weight.reshape(shape or shape_of(weight))
    return x if bias is None else x + bias.reshape(shape or shape_of(bias))


def per_channel(x: Any) -> tuple[int, ...]:
    return (-1, *[1] * (x.ndim - 2))


@lowers("native_layer_norm")
def _layer_norm(out: list[Type], x: Any, shape: list[Any], weight: Any, bias: Any, eps: Any) -> Any:
    mean, variance = moments(x, tuple(range(-len(shape), 0)))
    scale = 1 / np.sqrt(variance + eps)
    return _affine((x - mean) * scale, weight, bias), mean.detach(), scale.detach()


@lowers("native_group_norm")
def _group_norm(out: list[Type], x: Any, weight: Any, bias: Any, *sizes_and_eps: Any) -> Any:
    y, mean, scale = _layer_norm(out, x.reshape((*out[1].shape, -1)), [-1], None, None, sizes_and_eps[-1])
    return _affine(y.reshape(out[0].shape), weight, bias, per_channel(x)), mean[..., 0], scale[..., 0]


@lowers("native_batch_norm _native_batch_norm_legit")
def _batch_norm(
    out: list[Type], x: Any, weight: Any, bias: Any, means: Any, variances: Any, training: bool, rate: Any, eps: Any
) -> Any:
    channels, axes = per_channel(x), (0, *range(2, x.ndim))
    require(means is None or (means.dtype == x.dtype and not means.requires_grad), "this kind of running statistics")
    mean, variance = moments(x, axes) if training else (means.reshape(channels), variances.reshape(channels))
    if training and means is not None:
        count = count_of(x, axes)
        for running, batch in ((means, mean), (variances, variance * (count / (count - 1)))):
            running[...] = (1 - rate) * running + rate * batch.detach().reshape(-1)
    scale = 1 / np.sqrt(variance + eps)
    kept = [y.detach().reshape(-1) if training else full(0, type) for y, type in zip((mean, scale), out[1:])]
    return _affine((x - mean) * scale, weight, bias, channels), *kept


# With symbolic sizes, PyTorch rewrites batch norm as one of the next two operators.
@lowers("_native_batch_norm_legit.no_stats")
def _untracked(out: list[Type], x: Any, weight: Any, bias: Any, training: bool, rate: Any, eps: Any) -> Any:
    return _batch_norm(out, x, weight, bias, None, None, training, rate, eps)


@lowers("_native_batch_norm_legit_no_training")
def _frozen(out: list[Type], x: Any, weight: Any, bias: Any, means: Any, variances: Any, rate: Any, eps: Any) -> Any:
    return _batch_norm(out, x, weight, bias, means, variances, False, rate, eps)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    out: list[Type],
    query: Any,
    key: Any,
    value: Any,
    dropout: float = 0.0,
    is_causal: bool = False,
    attn_mask: Any = None,
    scale: Any = None,
) -> Any:
    require(not dropout, "dropout")
    if (heads := shape_of(query)[1]) != shape_of(key)[1]:
        key, value = (np.repeat(x, heads // shape_of(x)[1], 1) for x in (key, value))
    scores = query @ np.swapaxes(key, -1, -2) * (count_of(query, [-1]) ** -0.5 if scale is None else scale)
    if is_causal:
        scores = np.where(positions(shape_of(scores), -1) <= positions(shape_of(scores), -2), scores, -math.inf)
    weights = softmax(scores if attn_mask is None else scores + attn_mask, -1, zero_if_masked=attn_mask is not None)
    data = scores.detach() if attn_mask is None else (scores + attn_mask).detach()
    top = data.max(-1, keepdims=True)
    return weights @ value, top[..., 0] + np.log(np.exp(data - top).sum(-1))

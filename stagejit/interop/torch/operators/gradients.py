"""The operators that PyTorch's backward passes run.

Most are the gradient of a lowering, taken by our own tape. They therefore agree with it at ties and kinks, and can be
differentiated in turn. The rest are given a saved result in place of the operand, and are written as formulas.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stagejit.eager.context import GRAD_ENABLED, enable_grad
from stagejit.eager.engine import backpropagate
from stagejit.eager.handle import read
from stagejit.eager.tensor import shape_of, wrap
from stagejit.interop.torch.operators.indexing import along
from stagejit.interop.torch.operators.layers import per_channel
from stagejit.interop.torch.operators.pointwise import pointwise, scaled
from stagejit.interop.torch.operators.resampling import UPSAMPLING
from stagejit.interop.torch.operators.table import full, lowering_of, lowers, type_of
from stagejit.ir.types import Type
from stagejit.nn.normalisation import moments


def pulled_back(function: Callable[..., Any], operands: Sequence[Any], cotangent: Any) -> list[Any]:
    """The cotangent of each of the `operands` of `function`, given that of its result."""
    records = GRAD_ENABLED.get() and any(x.requires_grad for x in (*operands, cotangent))
    with enable_grad():
        # Each operand gets a node of its own, so that the gradient is a partial one even if two are the same tensor.
        own = [x.copy() if records and x.requires_grad else x.detach().copy().requires_grad_() for x in operands]
        result = function(*own)
    edges: list[Any] = [read(x).edge for x in own]
    seeds: list[Any] = [(read(result).edge, read(full(cotangent, type_of(result))))]
    found = backpropagate(seeds, set(edges), records, True) if result.requires_grad else {}
    return [wrap(found[edge]) if edge in found else full(0, type_of(x)) for edge, x in zip(edges, own)]


def _through(name: str, x: Any, cotangent: Any, *args: Any, **kwargs: Any) -> Any:
    """The cotangent of `x` in `name(x, *args, **kwargs)`, whose result has the type of `cotangent`."""
    return pulled_back(lambda x: lowering_of(name)(type_of(cotangent), x, *args, **kwargs), [x], cotangent)[0]


def _elementwise(name: str) -> Callable[..., Any]:
    return lambda out, g, x, *args, **kwargs: _through(name, full(x, out), full(g, out), *args, **kwargs)


def _linear(name: str, unused: int = 0) -> Callable[..., Any]:
    """The transpose of a linear operator. Its first `unused` arguments only give the operand's shape."""
    return lambda out, g, *args, **kwargs: _through(name, full(0, out), g, *args[unused:], **kwargs)


for _name in "threshold hardtanh hardswish hardsigmoid hardshrink softshrink softplus gelu silu mish logit".split():  # noqa: SIM905
    lowers(f"{_name}_backward")(_elementwise(_name))
for _name in ("slice.Tensor", "select.int", "diagonal", "unfold"):
    lowers(f"{_name.partition('.')[0]}_backward")(_linear(_name, unused=1))
for _name in "avg_pool2d avg_pool3d reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d".split():  # noqa: SIM905
    lowers(f"{_name}_backward")(_linear(_name, unused=1))
for _name in ("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"):
    lowers(f"{_name}_backward")(_linear(_name))


def _upsampling(name: str) -> Callable[..., Any]:
    return lambda out, g, sizes, given, *args, **kwargs: _through(name, full(0, out), g, sizes, *args, **kwargs)


for _name in UPSAMPLING:
    lowers(f"{_name}_backward")(_upsampling(_name))

pointwise("tanh_backward")(lambda g, y: g * (1 - y * y))
pointwise("sigmoid_backward")(lambda g, y: g * (1 - y) * y)
pointwise("native_dropout_backward")(lambda g, mask, scale: g * mask * scale)
pointwise("leaky_relu_backward")(lambda g, x, slope, is_result: _elementwise("leaky_relu")(type_of(g + x), g, x, slope))
pointwise("_softmax_backward_data")(lambda g, y, dim, dtype: y * (g - _total(g * y, dim)))
pointwise("_log_softmax_backward_data")(lambda g, y, dim, dtype: g - np.exp(y) * _total(g, dim))
lowers("glu_backward")(lambda out, g, x, dim: _through("glu", x, g, dim))


def _total(x: Any, dim: int) -> Any:
    return x.sum(dim, keepdims=True) if x.ndim else x


@lowers("elu_backward")
def _elu(out: Type, g: Any, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Any) -> Any:
    if not is_result:
        return _elementwise("elu")(out, g, x, alpha, scale, input_scale)
    x = np.where(x == 0, x.detach(), x)  # at 0 PyTorch takes the slope from the left, and the curvature from the right
    return np.where(x <= 0, scaled(g, input_scale) * (x + alpha * scale), scaled(g, scale))


@lowers("log_sigmoid_backward")
def _log_sigmoid(out: Type, g: Any, x: Any, buffer: Any) -> Any:
    return g * lowering_of("sigmoid")(type_of(x), -x)


@lowers("_prelu_kernel_backward")
def _prelu(out: list[Type], g: Any, x: Any, slope: Any) -> Any:
    operands = [full(x, out[0]), full(slope, out[1])]
    return pulled_back(lambda x, slope: lowering_of("_prelu_kernel")(out[0], x, slope), operands, g)


def _loss(name: str) -> Callable[..., Any]:
    def lowering(out: Type, g: Any, x: Any, target: Any, *args: Any) -> Any:
        operands = [full(x, out), full(target, out)]
        return pulled_back(lambda x, target: lowering_of(name)(out, x, target, *args), operands, g)[0]

    return lowering


for _name in ("mse_loss", "huber_loss", "smooth_l1_loss", "binary_cross_entropy"):
    lowers(f"{_name}_backward")(_loss(_name))


@lowers("nll_loss_backward nll_loss2d_backward")
def _nll_loss(out: Type, g: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: Any, total: Any) -> Any:
    forward = lowering_of("nll_loss_forward")
    return pulled_back(lambda x: forward(None, x, target, weight, reduction, ignored)[0], [x], g)[0]


@lowers("embedding_dense_backward")
def _embedding(out: Type, g: Any, index: Any, count: Any, padding: Any, by_frequency: bool) -> Any:
    return _through("embedding", full(0, out), g, index, padding, by_frequency)


def _register_max_pool(rank: int) -> None:
    @lowers(f"max_pool{rank}d_with_indices_backward adaptive_max_pool{rank}d_backward")
    def max_pool(out: Type, g: Any, x: Any, *settings_and_places: Any) -> Any:
        flat = [y.reshape((*shape_of(y)[:-rank], -1)) for y in (full(0, out), settings_and_places[-1], g)]
        return along(flat[0], -1, flat[1]).added(flat[2]).reshape(out.shape)


_register_max_pool(2)
_register_max_pool(3)


def _asked_for(out: list[Type], gradients: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    """The gradients that `mask` asks for. Some kernels return the others too, and `out` then has a type for each."""
    return list(gradients) if len(out) == len(mask) else [x for x, is_wanted in zip(gradients, mask) if is_wanted]


@lowers("convolution_backward")
def _convolution(out: list[Type], g: Any, x: Any, weight: Any, bias_shape: Any, *settings_and_mask: Any) -> Any:
    *settings, mask = settings_and_mask
    by_x, by_weight = pulled_back(
        lambda *xs: lowering_of("convolution")(type_of(g), *xs, None, *settings), [x, weight], g
    )
    return _asked_for(out, [by_x, by_weight, g.sum((0, *range(2, g.ndim)))], mask)


@lowers("grid_sampler_2d_backward grid_sampler_3d_backward")
def _grid_sample(out: list[Type], g: Any, x: Any, grid: Any, *settings_and_mask: Any) -> Any:
    forward, settings = lowering_of("grid_sampler_2d"), settings_and_mask[:-1]
    gradients = pulled_back(lambda *xs: forward(type_of(g), *xs, *settings), [x, grid], g)
    return gradients[-len(out) :]  # the one by the grid is always returned


def _normalised(x: Any, axes: tuple[int, ...], mean: Any, scale: Any) -> tuple[Any, Any]:
    """`(x - mean) * scale`, and `scale`. The statistics were saved without a history, so it is restored here."""
    if x.requires_grad and GRAD_ENABLED.get():
        mean, variance = moments(x, axes)
        scale = scale.detach() / np.sqrt(1 + scale.detach() ** 2 * (variance - variance.detach()))
    return (x - mean) * scale, scale


def _through_statistics(g: Any, unit: Any, scale: Any, axes: tuple[int, ...]) -> Any:
    """The cotangent of a normalisation's operand, given `g`, that of its result `unit`."""
    return (g - g.mean(axes, keepdims=True) - unit * (g * unit).mean(axes, keepdims=True)) * scale


@lowers("native_layer_norm_backward")
def _layer_norm(
    out: list[Type], g: Any, x: Any, shape: Any, mean: Any, scale: Any, weight: Any, bias: Any, mask: Any
) -> Any:
    outer, axes = tuple(range(x.ndim - len(shape))), tuple(range(-len(shape), 0))
    unit, scale = _normalised(x, axes, mean, scale)
    by_x = _through_statistics(g if weight is None else g * weight, unit, scale, axes)
    return _asked_for(out, [by_x, (g * unit).sum(outer), g.sum(outer)], mask)


@lowers("native_group_norm_backward")
def _group_norm(out: list[Type], g: Any, x: Any, mean: Any, scale: Any, weight: Any, *sizes_and_mask: Any) -> Any:
    grouped, outer = (*shape_of(mean), -1), (0, *range(2, x.ndim))
    unit, scale = _normalised(x.reshape(grouped), (-1,), mean[..., None], scale[..., None])
    weighted = g if weight is None else g * weight.reshape(per_channel(x))
    by_x = _through_statistics(weighted.reshape(grouped), unit, scale, (-1,)).reshape(shape_of(x))
    return _asked_for(out, [by_x, (g * unit.reshape(shape_of(x))).sum(outer), g.sum(outer)], sizes_and_mask[-1])


@lowers("native_batch_norm_backward")
def _batch_norm(out: list[Type], g: Any, x: Any, weight: Any, means: Any, variances: Any, *saved: Any) -> Any:
    (mean, scale, training, eps, mask), channels, axes = saved, per_channel(x), (0, *range(2, x.ndim))
    weighted = g if weight is None else g * weight.reshape(channels)
    if training:
        unit, scale = _normalised(x, axes, mean.reshape(channels), scale.reshape(channels))
        by_x = _through_statistics(weighted, unit, scale, axes)
    else:
        scale = 1 / np.sqrt(variances.reshape(channels) + eps)
        unit, by_x = (x - means.reshape(channels)) * scale, weighted * scale
    return _asked_for(out, [by_x, (g * unit).sum(axes), g.sum(axes)], mask)


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention(out: list[Type], g: Any, query: Any, key: Any, value: Any, *saved: Any, **settings: Any) -> Any:
    forward = lowering_of("_scaled_dot_product_flash_attention_for_cpu")
    return pulled_back(lambda *xs: forward(None, *xs, *saved[2:], **settings)[0], [query, key, value], g)

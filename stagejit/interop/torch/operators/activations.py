"""Activations and losses. PyTorch's decompositions of them have wrong derivatives at their kinks or in their tails."""

import math
from typing import Any

import numpy as np

from stagejit import special
from stagejit.eager.tape import record
from stagejit.eager.tensor import operand, wrap
from stagejit.interop.torch.operators.pointwise import pointwise, scaled
from stagejit.interop.torch.operators.table import cast, full, lowers, with_flat_slope
from stagejit.ir.types import Type
from stagejit.nn.patches import sliced
from stagejit.ops.transcendental import softplus

NONE, MEAN = 0, 1  # ATen's codes for the reduction of a loss


@pointwise("relu threshold")
def _threshold(x: Any, threshold: Any = 0, value: Any = 0) -> Any:
    return np.where(x <= threshold, value, with_flat_slope(x))


@pointwise("leaky_relu _prelu_kernel")
def _leaky_relu(x: Any, slope: Any = 0.01) -> Any:
    x = with_flat_slope(x)
    return np.where(x > 0, x, x * slope)


@pointwise("hardtanh")
def _hardtanh(x: Any, low: Any = -1, high: Any = 1) -> Any:
    return np.where(x <= low, low, np.where(x >= high, high, with_flat_slope(x)))


@pointwise("hardswish")
def _hardswish(x: Any) -> Any:
    return np.where(x <= -3, 0, np.where(x >= 3, x, x * (x + 3) / 6))


@pointwise("elu")
def _elu(x: Any, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Any:
    """At 0 PyTorch takes the slope from the left, and the curvature from the right."""
    stretched = scaled(x, input_scale)
    below = np.where(x == 0, stretched, np.expm1(np.where(x < 0, stretched, 0)))
    return np.where(x <= 0, scaled(below, alpha * scale), scaled(x, scale))


@pointwise("softplus")
def _softplus(x: Any, beta: Any = 1, threshold: Any = 20) -> Any:
    stretched, edge = scaled(x, beta), cast(threshold, x.dtype)
    curve = wrap(record(softplus, operand(stretched), operand(edge)))
    return curve if stretched is x else np.where(stretched > edge, x, scaled(curve, 1 / beta))  # it may have overflowed


@pointwise("gelu")
def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x * special.expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return 0.5 * x * (1 + special.erf(x * math.sqrt(0.5)))


pointwise("hardsigmoid")(lambda x: _hardtanh(x, -3, 3) / 6 + 0.5)
pointwise("hardshrink")(lambda x, width=0.5: np.where(abs(x) <= width, 0, with_flat_slope(x)))
pointwise("softshrink")(lambda x, width=0.5: np.where(abs(x) <= width, 0, with_flat_slope(x) - np.sign(x) * width))
pointwise("celu")(lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha))
pointwise("silu")(lambda x: x * special.expit(x))
pointwise("mish")(lambda x: x * np.tanh(np.logaddexp(0, x)))
lowers("log_sigmoid_forward")(lambda out, x: (-np.logaddexp(0, -x), full(0, out[1])))


@lowers("glu")
def _glu(out: Type, x: Any, dim: int = -1) -> Any:
    half = out.shape[dim]
    return sliced(x, dim, 0, half) * special.expit(sliced(x, dim, half, half))


def reduced(losses: Any, reduction: int) -> Any:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


@pointwise("mse_loss")
def _mse_loss(x: Any, target: Any, reduction: int = MEAN) -> Any:
    return reduced((x - target) ** 2, reduction)


@pointwise("huber_loss")
def _huber_loss(x: Any, target: Any, reduction: int = MEAN, delta: Any = 1.0) -> Any:
    miss = x - target
    return reduced(np.where(abs(miss) < delta, 0.5 * miss**2, delta * (abs(miss) - 0.5 * delta)), reduction)


@pointwise("smooth_l1_loss")
def _smooth_l1_loss(x: Any, target: Any, reduction: int = MEAN, beta: Any = 1.0) -> Any:
    return _huber_loss(x, target, reduction, beta) / beta if beta else reduced(abs(x - target), reduction)


@lowers("binary_cross_entropy_with_logits")
def _with_logits(
    out: Type, x: Any, target: Any, weight: Any = None, pos_weight: Any = None, reduction: int = MEAN
) -> Any:
    x, target = cast(x, out.dtype), cast(target, out.dtype)
    if_positive = target if pos_weight is None else target * pos_weight
    losses = if_positive * np.logaddexp(0, -x) + (1 - target) * np.logaddexp(0, x)
    return reduced(losses if weight is None else losses * weight, reduction)

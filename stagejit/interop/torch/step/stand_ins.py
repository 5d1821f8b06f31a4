"""Compositions that a rehearsal runs in place of operators whose derivative formulas need sizes as plain numbers.

Each has the operator's values and derivatives, and is made of operators whose formulas keep a size symbolic.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._decomp import decomposition_table

aten = torch.ops.aten


def _masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


def _batch_norm_backward(
    gradient: torch.Tensor, x: torch.Tensor, weight: Any, means: Any, variances: Any, *rest: Any
) -> tuple[Any, ...]:
    """The statistics are computed again, since the saved ones have no derivatives."""
    *_, training, eps, wanted = rest
    channels, axes = (-1, *[1] * (x.ndim - 2)), (0, *range(2, x.ndim))
    centred = x - (x.mean(axes, keepdim=True) if training else means.reshape(channels))
    variance = centred.square().mean(axes, keepdim=True) if training else variances.reshape(channels)
    scale = torch.rsqrt(variance + eps)
    normalised = centred * scale
    by_weight, by_bias = (gradient * normalised).sum(axes), gradient.sum(axes)
    if training:
        count = math.prod(x.shape[axis] for axis in axes)
        gradient = gradient - (by_bias.reshape(channels) + normalised * by_weight.reshape(channels)) / count
    by_x = gradient * (scale if weight is None else scale * weight.reshape(channels))
    return tuple(each if is_wanted else None for each, is_wanted in zip((by_x, by_weight, by_bias), wanted))


_STAND_INS: dict[Any, Callable[..., Any]] = {
    aten.sgn.default: torch.sign,  # the slope of `abs`; this raises for a complex tensor, which ends the rehearsal
    aten.glu_backward.default: decomposition_table[aten.glu_backward.default],
    aten.masked_select.default: _masked_select,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
}


@contextmanager
def standing_in() -> Iterator[None]:
    """In this block, PyTorch's Python dispatcher calls the compositions, before autograd sees the operators."""
    with ExitStack() as stack:
        for op, composition in _STAND_INS.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(patch.dict(op.py_kernels, {torch._C.DispatchKey.AutogradCPU: composition}))
            op._dispatch_cache.clear()
        yield

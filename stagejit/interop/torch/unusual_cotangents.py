"""Backward passes whose cotangents are not plain arrays: batched by a vmap, dual, sparse or lazily zero.

A backward pass is linear in its cotangents, so each of these reduces to passes over plain ones.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _functorch as functorch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.autograd import forward_ad

from stagejit.interop.torch.fallback import require_internal
from stagejit.source import Source

Tensors = Sequence[Any]  # None stands for an absent cotangent or gradient
# Takes plain cotangents, and the length of their leading batch axis if they have one. The gradients then have it too.
PullBack = Callable[[Tensors, int | None], Tensors]


def in_forward_mode(source: Source) -> str:
    """An expression, for generated code, that is true while forward-mode differentiation is active."""
    require_internal(forward_ad, "_current_level")
    return f"{source.constant(forward_ad)}._current_level >= 0"


def _each(function: Callable[..., Any], *lists: Tensors) -> list[Any]:
    """Like `map`, but it gives None wherever the first list has None."""
    return [None if items[0] is None else function(*items) for items in zip(*lists)]


def pull_back_unusual(pull_back: PullBack, cotangents: Tensors) -> tuple[Any, ...]:
    """The gradients for any cotangents, given a `pull_back` that takes only plain ones."""
    present = [x for x in cotangents if x is not None]
    if torch._C._are_functorch_transforms_active():
        return _inside_vmap(pull_back, cotangents)
    if any(map(functorch.is_legacy_batchedtensor, present)):
        return _with_batched_gradients(pull_back, cotangents)
    if any(map(_is_dual, present)):
        primals = pull_back_unusual(pull_back, _each(lambda x: forward_ad.unpack_dual(x).primal, cotangents))
        tangents = pull_back_unusual(pull_back, _each(lambda x: forward_ad.unpack_dual(x).tangent, cotangents))
        return tuple(_each(lambda x, t: x if t is None else forward_ad.make_dual(x, t), primals, tangents))
    return tuple(pull_back(_each(_plain, cotangents), None))


def _is_dual(x: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(x).tangent is not None


def _plain(x: torch.Tensor) -> torch.Tensor:
    if x._is_zerotensor():
        return x + torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    return x.to_dense().resolve_neg()


def _over_leading_axis(pull_back: PullBack, batches: Tensors) -> list[Any]:
    """Runs one batched pass. Cotangents that are unusual in a second way get a pass for each row instead."""
    size = max(len(x) for x in batches if x is not None)
    batches = _each(lambda x: x.expand(size, *x.shape[1:]), batches)
    is_nested = torch._C._are_functorch_transforms_active()
    if not is_nested and not any(functorch.is_legacy_batchedtensor(x) or _is_dual(x) for x in batches if x is not None):
        return list(pull_back(_each(_plain, batches), size))
    rows = [pull_back_unusual(pull_back, _each(lambda x, at=at: x[at], batches)) for at in range(size)]
    return _each(lambda *parts: torch.stack(parts), *rows)


def _with_batched_gradients(pull_back: PullBack, cotangents: Tensors) -> tuple[Any, ...]:
    """For `is_grads_batched=True` and `vectorize=True`, which use PyTorch's older vmap."""
    level = torch._C._vmapmode_decrement_nesting() + 1
    try:
        found = _over_leading_axis(pull_back, _each(lambda x: torch._remove_batch_dim(x, level, 1, 0), cotangents))
    finally:
        torch._C._vmapmode_increment_nesting()
    return tuple(_each(lambda x: torch._add_batch_dim(x, 0, level), found))


def _inside_vmap(pull_back: PullBack, cotangents: Tensors) -> tuple[Any, ...]:
    transform = retrieve_current_functorch_interpreter()
    if transform.key() != functorch.TransformType.Vmap:
        raise NotImplementedError(
            "a graph that stagejit recorded outside a torch.func transform can be differentiated only inside vmap; "
            "call the compiled function inside the transform too"
        )
    level, size = transform.level(), transform.batch_size()
    batches = _each(lambda x: functorch._remove_batch_dim(x, level, size, 0), cotangents)
    with transform.lower():
        found = _over_leading_axis(pull_back, batches)
    return tuple(_each(lambda x: functorch._add_batch_dim(x, 0, level), found))

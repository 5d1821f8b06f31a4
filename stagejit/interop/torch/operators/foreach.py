"""The `_foreach_` operators of optimisers and gradient clipping, which apply one operator to each tensor of a list."""

from collections.abc import Callable
from typing import Any

import torch

from stagejit.eager.handle import read, write
from stagejit.interop.torch.operators.table import LOWERINGS, full, lowering_of, type_of
from stagejit.ir.types import Type

_MAPPED = """
    add.Tensor sub.Tensor mul.Tensor div.Tensor pow.Tensor_Tensor lerp.Tensor addcmul addcdiv maximum minimum clamp_min
    clamp_max abs neg sign reciprocal sqrt rsqrt exp expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos
    atan sigmoid erf erfc lgamma floor ceil round trunc frac norm.Scalar max copy zero clone
"""
# These take their factors as the elements of one tensor, and not as a list.
_LEFT_OUT = {f"_foreach_{name}{suffix}.Tensor" for name in ("addcmul", "addcdiv") for suffix in ("", "_")}


def _mapped(lowering: Callable[..., Any]) -> Callable[..., Any]:
    def on_each(out: list[Type], *args: Any, **kwargs: Any) -> list[Any]:
        columns = [x if isinstance(x, list | tuple) else [x] * len(out) for x in args]
        return [lowering(*row, **kwargs) for row in zip(out, *columns, strict=True)]

    return on_each


def _mapped_in_place(lowering: Callable[..., Any]) -> Callable[..., Any]:
    """These operators have no results, so the lowering does the writes. A later item sees those to earlier ones."""

    def overwrite(out: Type, x: Any, *args: Any, **kwargs: Any) -> None:
        write(x, read(full(lowering(out, x, *args, **kwargs), out)))

    def on_each(out: list[Type], tensors: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        _mapped(overwrite)([type_of(x) for x in tensors], tensors, *args, **kwargs)
        return []

    return on_each


for _name in _MAPPED.split():
    for _suffix, _map in (("", _mapped), ("_", _mapped_in_place)):
        if _packet := getattr(torch.ops.aten, f"_foreach_{_name.partition('.')[0]}{_suffix}", None):
            for _op in (getattr(_packet, overload) for overload in _packet.overloads() if not overload.endswith("out")):
                if _op.__name__ not in _LEFT_OUT:
                    LOWERINGS[_op] = _map(lowering_of(_name))

"""What a file holds."""

from typing import NamedTuple

import numpy as np

from stagejit.closure.signature import ArrayKind, Signature
from stagejit.devices import moved
from stagejit.eager.tape import new_var
from stagejit.eager.tensor import Tensor, wrap
from stagejit.ir.sizes import least
from stagejit.stages.stage import Options
from stagejit.tracing.records import Traced


class SavedTrace(NamedTuple):
    signature: Signature
    traced: Traced
    sameness: list[int] | None  # of the operands, where an inner backward pass can see it
    bound: int = 0  # 1 where the first argument is a `self`, which is left out of the file


class Program(NamedTuple):
    options: Options
    traces: list[SavedTrace]


def operand_kinds(traced: Traced) -> list[ArrayKind]:
    """As they were traced, but all as tensors."""
    kinds: dict[int, ArrayKind] = {}
    for each, value in zip(traced.inputs, traced.graph.inputs):
        if each.operand is not None:
            kinds.setdefault(each.operand, ArrayKind(True, value.type, each.requires_grad))
    return [kinds[operand] for operand in range(len(kinds))]


def captured_operands(traced: Traced) -> list[tuple[int, Tensor, bool]]:
    """With each, whether a call takes it from another operand's `.grad`."""
    grads = {grad for _, grad in traced.grads_read}
    return [(at, x, at in grads) for at, x in enumerate(traced.captured, len(traced.shapes) - len(traced.captured))]


def stand_in(kind: ArrayKind) -> Tensor | np.ndarray:
    """An array of this kind that, on the host, takes no memory."""
    data = np.broadcast_to(np.zeros((), kind.type.dtype), tuple(map(least, kind.type.shape)))
    return (
        wrap(new_var((moved(data, kind.device), None))).requires_grad_(kind.requires_grad) if kind.is_tensor else data
    )

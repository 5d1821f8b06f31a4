"""What a file holds, in the form that the writer takes and the reader gives."""

from functools import lru_cache
from typing import NamedTuple

from stagejit.closure.signature import Signature
from stagejit.eager.tensor import Tensor
from stagejit.ir.graph import Graph
from stagejit.saving.graphs import check_at_sizes
from stagejit.stages.stage import Options
from stagejit.tracing.records import Traced

_SIZES_REMEMBERED = 4096


class SavedTrace(NamedTuple):
    signature: Signature
    traced: Traced
    bound: int = 0  # 1 where the first argument is a `self`, which is left out of the file


class FileContents(NamedTuple):
    options: Options
    traces: list[SavedTrace]


def own_tensors(traced: Traced) -> dict[int, Tensor]:
    """The captured tensors by operand, without those that a call takes from the `.grad` of another operand."""
    captured = enumerate(traced.captured, traced.argument_count)
    return {operand: tensor for operand, tensor in captured if operand not in traced.grad_owners}


class SizeCheck:
    """A formula's function that raises if a loaded graph would go out of bounds at the given symbolic sizes.

    A file's own assumptions about sizes can't be trusted to prevent that. So `sj.load` adds this check to each trace,
    and it is never written to a file.
    """

    def __init__(self, graph: Graph) -> None:
        self._check = lru_cache(_SIZES_REMEMBERED)(lambda *sizes: check_at_sizes(graph, sizes))

    def __call__(self, *sizes: int) -> bool:
        self._check(*sizes)
        return True

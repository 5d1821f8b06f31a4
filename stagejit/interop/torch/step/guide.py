"""What a rehearsal needs from a run of the same step on real tensors, which is its *guide*.

Fake tensors have no data, so the guide supplies each number and each size that depends on data. A replay checks those
numbers. The guide also shows whether Python code could tell the fake tensors from real ones, and took another path.
"""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch

from stagejit.interop.torch.records import SYMBOLIC


@lru_cache(maxsize=256)
def _positions(code: CodeType) -> list[tuple[Any, ...]]:
    """The lines and columns of each instruction. Its offset won't do, since Python moves a call once it is hot."""
    return list(code.co_positions())


class Guide:
    def __init__(self) -> None:
        self.shapes: dict[int, torch.Size] = {}  # of the tensors, by their positions among the flattened arguments
        # For a line and an operator, the result of each call in turn, with its shape in the place of a tensor.
        self.answers: defaultdict[tuple[str, Any], list[Any]] = defaultdict(list)
        self.path: list[Any] = []  # each place where the user's code called PyTorch, with the arguments, and the result
        self.passes_run_python = False  # whether a backward pass may have run the user's code
        self._numbers: dict[int, tuple[int, torch.Tensor]] = {}  # by `id`; the tensors stay alive until `finish`
        self._place: Any = None

    def _outline(self, value: Any) -> Any:
        """The value with a number for each tensor, and with each symbolic size as it is in this run."""
        if isinstance(value, torch.Tensor):
            return "tensor", self._numbers.setdefault(id(value), (len(self._numbers), value))[0]
        if isinstance(value, SYMBOLIC):
            return repr(value.node.pytype(value.node.hint))
        if isinstance(value, slice):
            return self._outline((value.start, value.stop, value.step))
        if isinstance(value, tuple | list | dict):
            return [*map(self._outline, value.items() if isinstance(value, dict) else value)]
        return repr(value) if type(value) in (bool, int, float, str) else None

    def note_call(self, frame: FrameType, arguments: Any) -> None:
        """`frame` is the user's. PyTorch's own code makes other calls for fake tensors, so only the first counts."""
        if (place := (frame.f_code.co_filename, *_positions(frame.f_code)[frame.f_lasti // 2])) != self._place:
            self._place = place
            self.path.append((place, self._outline(arguments)))

    def finish(self, result: Any) -> None:
        self.path.append((self._place, self._outline(result)))
        self._numbers.clear()

    def line_of_difference(self, other: Guide) -> str | None:
        """Where the two runs first differ. The last entry is the result, so a shorter path differs too."""
        place = next(
            (ours[0] or ("the step", 0) for ours, theirs in zip(self.path, other.path) if ours != theirs), None
        )
        return place and f"{place[0]}:{place[1]}"

"""A step is one launch on the device. This says what a kernel's step holds, and which steps must wait for which."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from stagejit.backends.cupy.loop_kernel import FLAG
from stagejit.backends.cupy.source import Kernel
from stagejit.fuse.loop_ir import Access, Buffer

FAILURE = Buffer(FLAG, 1, argument=-1)  # a kernel sets it when an index is out of range


class KernelStep(NamedTuple):
    operands: tuple[Access, ...]
    written: frozenset[Buffer]
    kernel: Kernel
    grid: tuple[int, int]
    block: tuple[int, int]
    numbers: tuple[np.generic, ...]
    shared_bytes: int = 0


class Work(Protocol):
    """A step, or a launch of the loop IR."""

    @property
    def operands(self) -> Sequence[Access]: ...

    @property
    def written(self) -> Collection[Buffer]: ...


def prerequisites(works: Sequence[Work]) -> list[set[int]]:
    """For each item, the positions of the earlier ones that it must wait for.

    Only earlier writes matter, since no buffer is written once it has been read.
    """
    last_writer: dict[Buffer, int] = {}
    found = []
    for position, work in enumerate(works):
        found.append({last_writer[x.buffer] for x in work.operands if x.buffer in last_writer})
        last_writer.update(dict.fromkeys(work.written, position))
    return found

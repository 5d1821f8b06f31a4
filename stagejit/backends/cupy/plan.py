"""A stage's launches for one device and one set of sizes: its steps, and where their operands lie."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from stagejit.backends.cupy.loop_schedule import FAILURE, KernelStep, schedule_loop
from stagejit.backends.cupy.products import GemmStep, schedule_product
from stagejit.backends.cupy.routines import RoutineStep, schedule_routine
from stagejit.backends.cupy.runtime import cupy, load_kernels
from stagejit.fuse.buffers import plan_arena
from stagejit.fuse.loop_ir import Buffer, Launch, Loop, Product, Routine
from stagejit.ir.sizes import substitute

_ALIGNMENT = 256  # that of CUDA's own allocations, which cuBLAS's fastest kernels like

Step = KernelStep | GemmStep | RoutineStep


def _steps(launch: Launch, by_value: Collection[int | None]) -> list[Step]:
    if isinstance(launch, Routine):
        return [schedule_routine(launch)]
    parts: Sequence[Any] = schedule_product(launch) if isinstance(launch, Product) else [launch]
    return [step for part in parts for step in (schedule_loop(part, by_value) if isinstance(part, Loop) else [part])]


def _may_fail(launch: Launch) -> bool:
    for access in launch.operands:
        if access.indirect:
            index, rows = launch.operands[access.indirect.source].buffer.constant, access.indirect.rows
            if index is None or index.min() < -rows or index.max() >= rows:
                return True
    return isinstance(launch, Loop) and any(each.op == "require" for each in launch.body)


class Plan:
    """It is made, and run, with its device current.

    The arguments in `numbers` are single numbers on the host. Those in `by_value`, which only kernels read,
    are to be given as NumPy scalars; every other argument as a pointer.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        sizes: Sequence[int],
        arguments: int,
        numbers: Collection[int],
        upload: Callable[[np.ndarray], Any],
    ) -> None:
        accesses = [(launch, access) for launch in launches for access in launch.operands]
        in_memory = {x.buffer.argument for launch, x in accesses if x.indirect or not isinstance(launch, Loop)}
        self.by_value = {position for position in numbers if position not in in_memory}
        self.launches, self._may_fail = launches, any(map(_may_fail, launches))
        groups = [_steps(launch, self.by_value) for launch in launches]
        steps = [step for group in groups for step in group]
        self.origins = [position for position, group in enumerate(groups) for _ in group]

        used = [[access.buffer for access in step.operands] for step in steps]
        buffers = dict.fromkeys(buffer for each in used for buffer in each)
        room = {x: -(-substitute(x.nbytes, sizes) // _ALIGNMENT) * _ALIGNMENT for x in buffers if x.is_scratch}
        offsets, self._arena_bytes = plan_arena(used, room)
        constants = {x: upload(x.constant) for x in buffers if x.constant is not None}
        self._constants = [array.data for array in constants.values()]

        # The bases are the arguments, the arena, the flag and the constants.
        bases: dict[Buffer, int] = {x: x.argument for x in buffers if x.argument is not None}
        bases |= dict.fromkeys(room, arguments) | {FAILURE: arguments + 1}
        bases |= {buffer: position for position, buffer in enumerate(constants, arguments + 2)}
        functions = load_kernels(step.kernel for step in steps if isinstance(step, KernelStep))
        self._calls = [
            (
                step.bind(functions),
                [(bases[x], offsets.get(x, 0) + offset * x.dtype.itemsize) for x, _, offset, _ in step.operands],
            )
            for step in steps
        ]

    def run(self, arguments: Sequence[Any], after_step: Callable[[], None] | None = None) -> bool:
        """Queues the steps on the current stream. Only a plan that may fail waits, to say whether it did."""
        # CuPy's pool hands a freed block only to later work on the same stream, so the arena may be dropped early.
        arena = cupy.cuda.alloc(self._arena_bytes)
        flag = cupy.zeros((), FAILURE.dtype) if self._may_fail else None
        bases = [*arguments, arena, arena if flag is None else flag.data, *self._constants]
        for call, places in self._calls:
            call(*[bases[base] + offset if offset else bases[base] for base, offset in places])
            if after_step:
                after_step()
        return flag is not None and bool(flag.get())

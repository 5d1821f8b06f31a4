"""A stage's launches for one device and one set of sizes: its steps, and where their operands lie."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stagejit.backends.cupy import cublas
from stagejit.backends.cupy.functions import BYTE
from stagejit.backends.cupy.fused_kernel import Arguments, FusedKernel
from stagejit.backends.cupy.graphs import MemoryRange, assign_branches, capture, copy_steps
from stagejit.backends.cupy.loop_schedule import schedule_loop
from stagejit.backends.cupy.products import GemmStep, schedule_product
from stagejit.backends.cupy.routines import RoutineStep, schedule_routine
from stagejit.backends.cupy.runtime import load_kernels
from stagejit.backends.cupy.schedule import Part
from stagejit.backends.cupy.steps import FAILURE, KernelStep, prerequisites
from stagejit.backends.cupy.workspace import HEADER_BYTES, Workspace, give_back, take_workspace
from stagejit.fuse.buffers import plan_arena
from stagejit.fuse.loop_ir import Access, Buffer, Launch, Loop, Product, Routine
from stagejit.ir.sizes import substitute

_ALIGNMENT = 256  # that of CUDA's own allocations, which cuBLAS's fastest kernels like
_MOST_BYTES_IN_BRANCHES = 64 << 20  # steps that run at once can't share memory, and more would overflow the cache
_RUNS_BEFORE_CAPTURE = 2  # so that a size which is seen only once or twice doesn't pay for a graph

Step = KernelStep | GemmStep | RoutineStep


def _sized(launch: Launch, sizes: Sequence[int]) -> Launch:
    fields = {name: value for name, value in vars(launch).items() if name not in ("body", "parameters")}
    return replace(launch, **substitute(fields, sizes)) if sizes else launch


def _steps(part: Part, sizes: Sequence[int], by_value: Collection[int | None]) -> list[Step]:
    if isinstance(part, FusedKernel):
        return [part.step(sizes)]
    launch = _sized(part, sizes)
    if isinstance(launch, Routine):
        return [schedule_routine(launch)]
    pieces: Sequence[Any] = schedule_product(launch) if isinstance(launch, Product) else [launch]
    return [
        step for piece in pieces for step in (schedule_loop(piece, by_value) if isinstance(piece, Loop) else [piece])
    ]


def _may_fail(launch: Launch, sizes: Sequence[int]) -> bool:
    """Whether a launch can fail at run time.

    A constant index is checked now, so the call need not wait for the device.
    """
    for access in launch.operands:
        if access.indirect:
            index, rows = (
                launch.operands[access.indirect.source].buffer.constant,
                substitute(access.indirect.rows, sizes),
            )
            if index is None or index.min() < -rows or index.max() >= rows:
                return True
    return isinstance(launch, Loop) and any(each.op == "require" for each in launch.body)


class _LinkedStep(NamedTuple):
    """A step that lacks only its pointers to be launched."""

    launch: Callable[[tuple[Any, ...]], None]
    pointers: list[int]  # their positions in the plan's table of pointers


@dataclass
class _Binding:
    """The state of a plan that depends on one workspace's addresses."""

    pointers: list[Any]  # those of the plan's table that are the same in every call
    runs: int = 0
    graph: Any = None


class Plan:
    """A stage's steps, ready to run. Its device must be the current one when it is made, and when it is run.

    The arguments in `by_value` are to be given as NumPy scalars, and every other argument as a pointer.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        sizes: Sequence[int],
        arguments: Arguments,
        extents: Sequence[MemoryRange],
        as_graph: bool,
        upload: Callable[[np.ndarray], Any],
    ) -> None:
        self.parts, self.by_value, self._as_graph = parts, arguments.by_value, as_graph
        launches = [x for part in parts for x in (part.launches if isinstance(part, FusedKernel) else [part])]
        self._may_fail = any(_may_fail(launch, sizes) for launch in launches if launch.can_fail)
        groups = [_steps(part, sizes, () if as_graph else self.by_value) for part in parts]
        self._part_ends = np.cumsum([len(group) for group in groups]).tolist()
        steps = [step for group in groups for step in group]
        buffers = dict.fromkeys(access.buffer for step in steps for access in step.operands)

        def room(buffer: Buffer) -> int:
            return -(-substitute(buffer.nbytes, sizes) // _ALIGNMENT) * _ALIGNMENT

        has_branches = as_graph and sum(room(x) for x in buffers if x.is_scratch) <= _MOST_BYTES_IN_BRANCHES
        self._prerequisites = prerequisites(steps) if has_branches else [set() for _ in steps]  # type: ignore[arg-type]
        self._branches = assign_branches(self._prerequisites) if has_branches else [0] * len(steps)
        blas_workspaces = {branch: Buffer(BYTE, cublas.WORKSPACE_BYTES) for branch in set(self._branches)}
        steps = [
            step._replace(workspace=blas_workspaces[branch]) if isinstance(step, GemmStep) else step
            for step, branch in zip(steps, self._branches)
        ]

        # In a graph, each argument's place is taken by a copy in the workspace.
        copied = [x for x in buffers if as_graph and x.argument is not None and x is not FAILURE]
        stand_ins = {x: _stand_in(extents[x.argument or 0]) for x in copied}
        before, after = _copies(stand_ins, arguments)

        def in_graph(access: Access) -> Access:
            stand_in = stand_ins.get(access.buffer)
            return stand_in._replace(offset=stand_in.offset + access.offset) if stand_in else access

        operands = [*(x.operands for x in before), *([*map(in_graph, x.operands)] for x in steps)]
        operands += [x.operands for x in after]
        used = [[access.buffer for access in each] for each in operands]
        scratch = {x: room(x) for each in used for x in each if x.is_scratch}
        offsets, size = plan_arena([list(scratch)] if has_branches else used, scratch)
        self._workspace_bytes = HEADER_BYTES + size
        self._offsets = {x: HEADER_BYTES + offset for x, offset in offsets.items()} | {FAILURE: 0}
        self._constants = {x: upload(x.constant) for each in used for x in each if x.constant is not None}

        calls = self._link([*before, *steps, *after], operands, len(extents))
        self.launch_count = len(calls)  # counts kernels and library calls, whether or not a graph is captured
        first, last = len(before), len(before) + len(steps)
        self._before, self._calls, self._after = calls[:first], calls[first:last], calls[last:]

    def _link(self, steps: Sequence[Step], operands: Sequence[Sequence[Access]], arguments: int) -> list[_LinkedStep]:
        """Lays out the table of pointers: the arguments, then places within them, and then the fixed places."""
        places = dict.fromkeys((x.buffer, x.offset * x.buffer.dtype.itemsize) for each in operands for x in each)
        self._fixed = [(x, offset) for x, offset in places if x.argument is None or x is FAILURE]
        moving = [(x, offset) for x, offset in places if x.argument is not None and x is not FAILURE]
        within = [(x, offset) for x, offset in moving if offset]
        self._within_arguments = [(x.argument or 0, offset) for x, offset in within]
        positions = {(x, offset): x.argument or 0 for x, offset in moving}
        positions |= {place: at for at, place in enumerate([*within, *self._fixed], arguments)}
        functions = load_kernels(step.kernel for step in steps if isinstance(step, KernelStep))
        return [
            _LinkedStep(
                _launcher(step, functions), [positions[x.buffer, x.offset * x.buffer.dtype.itemsize] for x in each]
            )
            for step, each in zip(steps, operands)
        ]

    def _bind(self, workspace: Workspace) -> _Binding:
        pointers = [
            self._constants[x].data + offset if x.constant is not None else workspace.memory + self._offsets[x] + offset
            for x, offset in self._fixed
        ]
        binding = workspace.bindings[self] = _Binding(pointers)
        return binding

    def run(self, device: int, arguments: list[Any], after_part: Callable[[], None] | None = None) -> bool:
        """Queues the steps on the current stream, and gives whether one failed. It waits only if the plan may fail."""
        workspace = take_workspace(device, self._workspace_bytes)
        binding = workspace.bindings.get(self) or self._bind(workspace)
        table = [*arguments, *[arguments[at] + offset for at, offset in self._within_arguments], *binding.pointers]
        if not self._as_graph and after_part is None:
            _launch(self._calls, table)
        else:
            _launch(self._before, table)
            self._run_graph(binding, table) if after_part is None else self._run_by_parts(table, after_part)
            _launch(self._after, table)
        failed = self._may_fail and bool(workspace.flag.get())
        if not failed:
            give_back(workspace)
        return failed

    def _run_graph(self, binding: _Binding, table: list[Any]) -> None:
        binding.runs += 1
        if binding.runs <= _RUNS_BEFORE_CAPTURE:
            return _launch(self._calls, table)
        if binding.graph is None:
            steps = [partial(_launch, [call], table) for call in self._calls]
            binding.graph = capture(steps, self._branches, self._prerequisites)
        binding.graph.launch()

    def _run_by_parts(self, table: list[Any], after_part: Callable[[], None]) -> None:
        for start, end in zip([0, *self._part_ends], self._part_ends):
            _launch(self._calls[start:end], table)
            after_part()


def _launch(calls: Sequence[_LinkedStep], table: list[Any]) -> None:
    for launch, pointers in calls:
        launch(tuple(map(table.__getitem__, pointers)))


def _launcher(step: Step, functions: dict[Any, Any]) -> Callable[[tuple[Any, ...]], None]:
    if not isinstance(step, KernelStep):
        call = step.bind()
        return lambda pointers: call(*pointers)
    function, (_, _, _, grid, block, numbers, shared_bytes) = functions[step.kernel], step
    return lambda pointers: function(grid, block, pointers + numbers, shared_bytes)


def _stand_in(extent: MemoryRange) -> Access:
    """The first element of a new buffer that can hold a copy of an argument."""
    return Access(Buffer(extent.dtype, extent.length), (), -extent.start)


def _copies(stand_ins: dict[Buffer, Access], arguments: Arguments) -> tuple[list[KernelStep], list[KernelStep]]:
    """The steps that copy the inputs to their stand-ins, and those that copy the outputs from theirs."""
    inputs, outputs = [], []
    for buffer, (copy, _, offset, _) in stand_ins.items():
        if copy.size and (buffer.argument or 0) < arguments.inputs:
            inputs.append((Access(copy, ()), Access(buffer, (), -offset), copy.size))
        elif copy.size:
            outputs.append((Access(buffer, ()), Access(copy, ()), copy.size))
    return copy_steps(inputs, arguments.by_value), copy_steps(outputs, ())

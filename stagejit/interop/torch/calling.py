"""Writes the code that runs a stage on PyTorch's tensors, for each kind of device."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, Protocol

import numpy as np
import torch

from stagejit.backends.counters import TOTALS
from stagejit.backends.cpu.executable import CpuExecutable
from stagejit.backends.cpu.threads import POOL
from stagejit.closure.compiled_stage import CompiledStage
from stagejit.closure.source import Source, listed
from stagejit.ir.sizes import symbols_in
from stagejit.ir.types import Type
from stagejit.memory import ThreadArena

_SMALL_BYTES = 64 << 10
_ARENA_BYTES = 1 << 20
_ARENA = ThreadArena(_ARENA_BYTES)
_NOTHING = np.empty(0, np.float32)


def _is_small(type: Type) -> bool:
    return isinstance(type.nbytes, int) and type.nbytes <= _SMALL_BYTES


def _inlined_program(compiled: CompiledStage) -> Any:
    graph = compiled.stage.graph
    executable, values = compiled.built(), [*graph.inputs, *graph.outputs]
    if not isinstance(executable, CpuExecutable) or not all(_is_small(value.type) for value in values):
        return None
    program = executable.program or executable.plan()
    is_simple = program.arena_bytes <= _ARENA_BYTES and program.workers <= POOL.workers
    return program if is_simple and not any(symbols_in(node.attrs) for node in executable.graph.nodes) else None


class Crossing(Protocol):
    """Writes the code that moves values between PyTorch's tensors and a stage's arrays, without copying them."""

    def array_of(self, source: Source, tensor: str, type: Type, is_tracked: bool) -> str: ...

    def tensor_of(self, source: Source, array: str) -> str: ...

    def copy_of(self, array: str) -> str: ...

    def empty_tensor(self, source: Source) -> str: ...

    def call_stage(
        self, source: Source, compiled: CompiledStage, inputs: Sequence[str], outputs: list[str], indent: str = ""
    ) -> None:
        """`inputs` are expressions without effects, and `outputs` new variables. It also reads the variable `sizes`."""


class _OnCpu:
    """Arrays are ndarrays. A small stage's native call is made in line, which halves its cost."""

    def array_of(self, source: Source, tensor: str, type: Type, is_tracked: bool) -> str:
        """Kernels read dense arrays. A small one that isn't, such as the cotangent of a sum, is copied once for all."""
        array = f"{tensor}{'.detach()' * is_tracked}.numpy()"
        return source.call(np.asarray, array, "None", "'C'") if _is_small(type) else array

    def tensor_of(self, source: Source, array: str) -> str:
        return source.call(torch.from_numpy, array)

    def copy_of(self, array: str) -> str:
        return f"{array}.copy()"

    def empty_tensor(self, source: Source) -> str:
        return self.tensor_of(source, source.constant(_NOTHING))

    def call_stage(
        self, source: Source, compiled: CompiledStage, inputs: Sequence[str], outputs: list[str], indent: str = ""
    ) -> None:
        if not outputs:
            source.line(f"{indent}pass")
            return
        program = _inlined_program(compiled)
        call = source.call(compiled.run, *inputs, "sizes=sizes")
        if compiled.stage.options.backend not in (None, "cpu"):  # whose arrays may be strided or read-only
            call = f"[x.copy() for x in {call}]"
        if program is None:
            source.line(f"{indent}{listed(outputs)} = {call}")
            return
        for name, value in zip(outputs, compiled.stage.graph.outputs):
            source.line(f"{indent}{name} = {source.call(np.empty, repr(value.shape), source.constant(value.dtype))}")
        tables = source.constant(program.table), f"{source.constant(_ARENA)}.block", source.constant(program.constants)
        is_stale = f"{source.constant(POOL)}.size != {program.thread_count}"
        # The usual way then plans again, or explains the failure.
        source.line(f"{indent}if {is_stale} or {source.call(program.interpreter, *tables, *inputs, *outputs)}:")
        source.line(f"{indent}    {listed(outputs)} = {call}")
        source.line(f"{indent}else: {source.constant(TOTALS)}.native_calls += 1")


class _OnCuda:
    """Arrays are tensors that autograd doesn't track. They become CuPy's arrays only while a stage runs."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._run_stage = device, import_module(f"{__package__}.cuda").run_stage  # which needs CuPy

    def array_of(self, source: Source, tensor: str, type: Type, is_tracked: bool) -> str:
        return f"{tensor}.data"

    def tensor_of(self, source: Source, array: str) -> str:
        return f"{array}.data"  # a new object, since a closure that held its own output would never be freed

    def copy_of(self, array: str) -> str:
        return f"{array}.clone()"

    def empty_tensor(self, source: Source) -> str:
        """The engine runs a backward on the stream of its forward only if some output was on the device."""
        return source.call(torch.empty, "0", f"device={source.constant(self._device)}")

    def call_stage(
        self, source: Source, compiled: CompiledStage, inputs: Sequence[str], outputs: list[str], indent: str = ""
    ) -> None:
        call = source.call(self._run_stage, source.constant(compiled), source.constant(self._device), "sizes", *inputs)
        source.line(f"{indent}{listed(outputs)} = {call}" if outputs else f"{indent}pass")


def crossing_for(device: torch.device) -> Crossing:
    return _OnCpu() if device.type == "cpu" else _OnCuda(device)

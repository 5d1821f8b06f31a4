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
from stagejit.ir.sizes import symbols_in
from stagejit.ir.types import Type
from stagejit.memory import ThreadArena
from stagejit.source import Source, listed

_SMALL_BYTES = 64 << 10
_ARENA_BYTES = 1 << 20
_ARENA = ThreadArena(_ARENA_BYTES)
_NOTHING = np.empty(0, np.float32)


def _is_small(type: Type) -> bool:
    return isinstance(type.nbytes, int) and type.nbytes <= _SMALL_BYTES


def _inlinable_plan(compiled: CompiledStage) -> Any:
    """The CPU back end's plan for this stage, if it is small and of fixed size, so that we can call it directly."""
    graph = compiled.stage.graph
    executable, values = compiled.built(), [*graph.inputs, *graph.outputs]
    if not isinstance(executable, CpuExecutable) or not all(_is_small(value.type) for value in values):
        return None
    program = executable.program or executable.plan()
    is_simple = program.arena_bytes <= _ARENA_BYTES and program.workers <= POOL.workers
    return program if is_simple and not any(symbols_in(node.attrs) for node in executable.graph.nodes) else None


class DeviceCode(Protocol):
    """Writes the code that moves values between PyTorch's tensors and a stage's arrays, without copying them."""

    def array_of(self, source: Source, tensor: str, type: Type, is_tracked: bool) -> str:
        """An expression for the tensor's data. `is_tracked` says that it may require grad while grad mode is on."""

    def tensor_of(self, source: Source, array: str) -> str: ...

    def copy_of(self, array: str) -> str: ...

    def empty_tensor(self, source: Source) -> str:
        """An expression for a new ordering tensor."""

    def call_stage(
        self, source: Source, compiled: CompiledStage, inputs: Sequence[str], outputs: list[str], indent: str = ""
    ) -> None:
        """Writes the call. `inputs` are expressions without effects, and `outputs` are new variables.

        The code also reads the variable `sizes`, which holds the values of the symbolic sizes.
        """


class _OnCpu:
    """Arrays are ndarrays. The generated code makes a small stage's native call itself, which halves its cost."""

    def array_of(self, source: Source, tensor: str, type: Type, is_tracked: bool) -> str:
        """Kernels read contiguous arrays. A small one that isn't, such as a sum's cotangent, is copied here, once."""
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
        program = _inlinable_plan(compiled)
        call = source.call(compiled.run, *inputs, "sizes=sizes")
        if compiled.stage.options.backend not in (None, "cpu"):  # its arrays may be strided or read-only
            call = f"[x.copy() for x in {call}]"
        if program is None:
            source.line(f"{indent}{listed(outputs)} = {call}")
            return
        for name, value in zip(outputs, compiled.stage.graph.outputs):
            source.line(f"{indent}{name} = {source.call(np.empty, repr(value.shape), source.constant(value.dtype))}")
        tables = source.constant(program.table), f"{source.constant(_ARENA)}.block", source.constant(program.constants)
        is_stale = f"{source.constant(POOL)}.size != {program.thread_count}"
        # If the thread count has changed or the native call fails, the ordinary call plans again or raises the error.
        source.line(f"{indent}if {is_stale} or {source.call(program.interpreter, *tables, *inputs, *outputs)}:")
        source.line(f"{indent}    {listed(outputs)} = {call}")
        source.line(f"{indent}else: {source.constant(TOTALS)}.native_calls += 1")


class _OnCuda:
    """Arrays are tensors that autograd doesn't track. They become CuPy's arrays only while a stage runs."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._run_stage = device, import_module(f"{__package__}.cuda").run_stage  # it needs CuPy

    def array_of(self, source: Source, tensor: str, type: Type, is_tracked: bool) -> str:
        return f"{tensor}.data"

    def tensor_of(self, source: Source, array: str) -> str:
        return f"{array}.data"  # a new object, since a node that held its own output would never be freed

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


def device_code_for(device: torch.device) -> DeviceCode:
    return _OnCpu() if device.type == "cpu" else _OnCuda(device)

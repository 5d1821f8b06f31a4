"""Writes the code that runs a stage. A small one's native call is made in line, which halves its cost."""

from collections.abc import Sequence
from typing import Any

import numpy as np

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


def _is_small(type: Type) -> bool:
    return isinstance(type.nbytes, int) and type.nbytes <= _SMALL_BYTES


def array_of(source: Source, tensor: str, type: Type, is_tracked: bool) -> str:
    """Kernels read dense arrays. A small one that isn't, such as the cotangent of a sum, is copied once for all."""
    array = f"{tensor}{'.detach()' * is_tracked}.numpy()"
    return source.call(np.asarray, array, "None", "'C'") if _is_small(type) else array


def _inlined_program(compiled: CompiledStage) -> Any:
    graph = compiled.stage.graph
    executable, values = compiled.built(), [*graph.inputs, *graph.outputs]
    if not isinstance(executable, CpuExecutable) or not all(_is_small(value.type) for value in values):
        return None
    program = executable.program or executable.plan()
    is_simple = program.arena_bytes <= _ARENA_BYTES and program.workers <= POOL.workers
    return program if is_simple and not any(symbols_in(node.attrs) for node in executable.graph.nodes) else None


def call_stage(
    source: Source, compiled: CompiledStage, inputs: Sequence[str], outputs: list[str], indent: str = ""
) -> None:
    """`inputs` are expressions without effects, and `outputs` new variables. It also reads the variable `sizes`."""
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

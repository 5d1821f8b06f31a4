"""Makes the native back end plan as if for another machine, and watches what it plans."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import pytest

import stagejit as sj
from stagejit.backends.cpu import executable, program, target


class Machine(NamedTuple):
    """The defaults make even small programs run in many tiles, on every thread."""

    threads: int
    cycles_per_thread: int = 100
    cache_bytes: int = 16 << 10
    vectors_like: target.Target | None = None  # LLVM splits or joins these vectors to suit the host


def _patch_everywhere(patch: pytest.MonkeyPatch, name: str, value: Any) -> None:
    modules = [x for key, x in sys.modules.items() if key.startswith("stagejit.backends.cpu") and hasattr(x, name)]
    assert modules, f"the back end no longer has {name}"
    for module in modules:
        patch.setattr(module, name, value)


@contextmanager
def running_on(machine: Machine) -> Iterator[list[Any]]:
    """Yields a list that collects each task that is planned. Memory starts as NaN, so that a stale read shows."""
    tasks: list[Any] = []
    plan, take, threads = program.Program.__init__, executable.take, sj.get_num_threads()

    def watched_plan(self: program.Program, *args: Any, **kwargs: Any) -> None:
        plan(self, *args, **kwargs)
        tasks.extend(self.tasks)

    def poisoned_take(nbytes: int) -> Any:
        block = take(nbytes)
        block[:] = 0xFF
        return block

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program.Program, "__init__", watched_plan)
        patch.setattr(executable, "take", poisoned_take)
        _patch_everywhere(patch, "CYCLES_PER_THREAD", machine.cycles_per_thread)
        _patch_everywhere(patch, "core_cache_bytes", lambda: machine.cache_bytes)
        if other := machine.vectors_like:
            changed = replace(target.host(), vector_bytes=other.vector_bytes, registers=other.registers)
            patch.setattr(program, "host", lambda: changed)
        sj.set_num_threads(machine.threads)
        try:
            yield tasks
        finally:
            sj.set_num_threads(threads)

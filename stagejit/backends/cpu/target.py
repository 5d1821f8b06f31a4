"""The processor that code is generated for."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from stagejit.backends.cpu.background import interruptibly

_X86_LEVELS = {"avx2": "x86-64-v3", "sse": "x86-64-v2"}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    has_fma: bool

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "-windows" in self.triple

    @property
    def code_model(self) -> str:
        """LLVM's code model.

        The C library may lie far from a kernel, and in Mach-O objects the linker adds no stubs for that.
        """
        return "large" if "-apple" in self.triple else "small"

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize


def _describe(triple: str, cpu: str, features: set[str], spelled: str) -> Target:
    if not triple.startswith("x86_64"):
        return Target(triple, cpu, spelled, vector_bytes=16, registers=32, has_fma=True)
    width = 64 if "avx512vl" in features else 32 if "avx2" in features else 16
    return Target(triple, cpu, spelled, width, 32 if width == 64 else 16, "fma" in features)


NEON = _describe("aarch64-unknown-linux-gnu", "generic", set(), "+neon")
AVX512 = _describe("x86_64-unknown-linux-gnu", "x86-64-v4", {"avx512vl", "fma"}, "")


@cache
def host() -> Target:
    """This processor, or the subset of it that `STAGEJIT_CPU` names."""
    # An interrupt within llvmlite could leave its lock held.
    triple, cpu, found = interruptibly(
        lambda: (llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features())
    )
    if "-windows" in triple:
        triple += "-elf"  # in a COFF object, LLVM's linker misreads a negative offset from a constant, and aborts
    features = {name for name, present in found.items() if present}
    level = os.environ.get("STAGEJIT_CPU", "")
    if not level:
        return _describe(triple, cpu, features, found.flatten())
    needed = {"avx2", "fma"} if level == "avx2" else {"sse4.2"}
    if level not in _X86_LEVELS or not needed <= features:
        raise ValueError(f"STAGEJIT_CPU={level} must be one of {list(_X86_LEVELS)} that this processor has")
    return _describe(triple, _X86_LEVELS[level], needed, "")


@cache
def core_cache_bytes() -> int:
    """The size of the largest cache that a core has to itself."""
    try:
        return 1024 * int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip("K\n"))
    except (OSError, ValueError):
        return 1 << 19

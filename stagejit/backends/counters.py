"""Process totals behind `sj.counters()`."""

from dataclasses import dataclass, replace


@dataclass(slots=True)
class Counters:
    """Functions traced, kernels that LLVM compiled, and calls of a stage on a back end."""

    traces: int = 0
    kernels_compiled: int = 0
    native_calls: int = 0


TOTALS = Counters()


def counters() -> Counters:
    """A snapshot of this process's totals."""
    return replace(TOTALS)

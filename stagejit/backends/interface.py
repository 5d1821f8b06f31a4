"""The interface between a back end and the code that runs stages."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from stagejit.ir.graph import Graph

# An executable with symbols calls this before it compiles for further sizes, with those sizes or with symbols for their
# ranges. A caller that has another way to its result may raise in it.
BEFORE_SPECIALISING: ContextVar[Callable[[tuple[Any, ...]], None]] = ContextVar("before_specialising")


class KernelCost(NamedTuple):
    name: str
    seconds: float
    flops: int
    bytes: int
    is_product: bool


class Executable(Protocol):
    @property
    def run(self) -> Callable[..., Sequence[Any]]:
        """Maps the graph's inputs, of any strides, to outputs that share no memory with them.

        Where the graph has symbols, the keyword `sizes` gives their values; otherwise it is ignored.
        Any number of threads may call it at once. Each call adds one to the count of native calls.
        """

    def profile(self, *arrays: Any) -> list[KernelCost]:
        """Runs a graph without symbols, and measures each of its kernels."""


class Backend(Protocol):
    def __call__(self, graph: Graph, results: int, fuse: bool) -> Executable:
        """Compiles a lowered graph.

        Its outputs after the first `results` are saved values, which are freed together.
        """

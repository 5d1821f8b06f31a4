"""All that the closures know of a back end."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from stagejit.ir.graph import Graph


class Executable(Protocol):
    @property
    def run(self) -> Callable[..., Sequence[Any]]:
        """Maps the graph's inputs, of any strides, to outputs that share no memory with them.

        Any number of threads may call it at once. Each call adds one to the count of native calls.
        """


class Backend(Protocol):
    def __call__(self, graph: Graph, results: int, fuse: bool) -> Executable:
        """`graph` is lowered. Its outputs after the first `results` are saved values, which die together."""

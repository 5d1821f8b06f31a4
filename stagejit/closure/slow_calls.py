"""Logs, once for each function, why it is slow to compile."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter

from stagejit.ir.graph import Node

# This is logged and not raised as a warning. Where warnings are errors, a busy machine would fail a correct program.
_LOGGER = logging.getLogger("stagejit.compile")
_PATIENCE_SECONDS = 5.0
_MANY_OPERATIONS = 1000  # fewer are compiled in about a second

TRACING, DERIVING = "tracing", "simplifying and differentiating"
GENERATING, FIRST_RUN = "generating code", "finishing the code and running it once"


def _cause(nodes: Sequence[Node], phase: str) -> str:
    """The likely cause and its remedy, given the largest graph and the phase that took longest."""
    if len(nodes) < _MANY_OPERATIONS:
        if phase == TRACING:
            return "Its own Python code is what is slow, and later calls skip that."
        return f"It has only {len(nodes)} operations, so large arrays or a busy machine are the likely cause."
    lines = Counter(node.origin.line for node in nodes if node.origin.line)
    source = "".join(f", {count:,} of them from {line}" for line, count in lines.most_common(1))
    return (
        f"It has at least {len(nodes):,} operations{source}. Python's loops are unrolled: write a long one "
        "with sj.func.scan, or replace a loop over elements with array operations or sj.func.vmap."
    )


class CompileClock:
    """The time that a function has spent on its latest trace, and on the stages that follow from it."""

    def __init__(self, name: str = "a function") -> None:
        self._name, self._has_logged = name, False
        self.restart()

    def restart(self) -> None:
        self._seconds: dict[str, float] = {}
        self._largest: Sequence[Node] = ()  # the graph that has the most operations

    @contextmanager
    def timing(self, phase: str, nodes: Sequence[Node] = ()) -> Iterator[Callable[[Sequence[Node]], None]]:
        """Times a block that works on `nodes`.

        The block may call the function that this yields with its nodes so far, so that a slow trace is logged while
        it is still running.
        """
        counted_until = perf_counter()

        def report(so_far: Sequence[Node]) -> None:
            nonlocal counted_until
            start, counted_until = counted_until, perf_counter()
            self._seconds[phase] = self._seconds.get(phase, 0) + counted_until - start
            self._largest = max(self._largest, so_far, key=len)
            self._log_if_slow()

        yield report
        report(nodes)

    def _log_if_slow(self) -> None:
        seconds = dict(self._seconds)  # another thread may be timing a backward pass
        if self._has_logged or sum(seconds.values()) < _PATIENCE_SECONDS:
            return
        self._has_logged = True
        spent = ", ".join(f"{phase} {time:.1f} s" for phase, time in seconds.items())
        cause = _cause(self._largest, max(seconds, key=seconds.__getitem__))
        _LOGGER.warning("stagejit: the first call of %s is slow (so far: %s). %s", self._name, spent, cause)

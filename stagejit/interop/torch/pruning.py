"""Asks PyTorch's engine which gradients the running backward pass needs.

`ctx.needs_input_grad` is fixed in the forward pass, so it doesn't reflect the `inputs` of `autograd.grad`. The engine
can say whether it will run a node. But it raises when the node is a leaf that was asked for, and an exception takes as
long as a small stage. So we sometimes assume that a gradient is needed without asking, which is never wrong.
"""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import torch

from stagejit.source import Source, listed

Edges = Sequence[tuple[Any, int]]

_PASSES_WITHOUT_ASKING = 256

_will_run = torch._C._will_engine_execute_node


def _answer(node: Any) -> bool | None:
    """Whether the engine will run this node, or None if it refuses to say."""
    try:
        return node is not None and _will_run(node)
    except RuntimeError:
        return None


def exactly_needed(edges: Edges) -> tuple[bool, ...]:
    return tuple([_answer(node) is not False for node, _ in edges])


class Pruner:
    """Once the engine has raised for an edge, the next passes of that kind assume that its gradient is needed."""

    def __init__(self, has_edge: Sequence[bool]) -> None:
        self._has_edge = has_edge
        # For each kind of pass, an iterator that yields which edges to assume, until it is time to ask again.
        self._assumed: dict[Any, Iterator[list[bool]]] = {}

    def write(self, source: Source) -> None:
        """Writes the code that sets `needed`, from `ctx` and the `kind` of pass."""
        asks = [f"assumed[{at}] or {source.call(_will_run, f'edges[{at}][0]')}" for at in range(len(self._has_edge))]
        needed = listed([ask if has_edge else "False" for ask, has_edge in zip(asks, self._has_edge)])
        source.line("edges = ctx.next_functions")
        source.line(f"try: assumed = next({source.constant(self._assumed)}[kind]); needed = {needed}")
        source.line("except (KeyError, StopIteration, RuntimeError, TypeError):")
        source.line(f"    needed = {source.call(self._learn, 'kind', 'edges')}")

    def _learn(self, kind: Any, edges: Edges) -> tuple[bool, ...]:
        known = next(self._assumed.get(kind, iter(())), [False] * len(edges))
        answers = [None if flag else _answer(node) for flag, (node, _) in zip(known, edges)]
        self._assumed[kind] = repeat([answer is None for answer in answers], _PASSES_WITHOUT_ASKING)
        return tuple([answer is not False for answer in answers])

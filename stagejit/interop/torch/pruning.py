"""Asks PyTorch's engine which gradients the running backward pass needs.

`needs_input_grad` is fixed in the forward pass. The engine knows better, but raises for a leaf that was asked
for, and an exception takes as long as a small stage. Computing a gradient that isn't needed is never wrong.
"""

from collections.abc import Sequence
from typing import Any

import torch

from stagejit.closure.source import Source, listed
from stagejit.interop.torch.inbox import current_pass
from stagejit.ir.sizes import estimate
from stagejit.stages.stage import Stage

_WORTH_AN_EXCEPTION_BYTES = 2 << 20

_LEAF = torch._C._functions.AccumulateGrad
_will_run = torch._C._will_engine_execute_node
_requested: dict[int, int] = {}  # the last backward pass that asked for each leaf, by its id


def _was_requested(node: Any) -> bool:
    return type(node) is _LEAF and _requested.get(id(node.variable)) == current_pass()


def _is_needed(node: Any) -> bool:
    try:
        return _was_requested(node) or _will_run(node)
    except RuntimeError:
        if current_pass() not in _requested.values():
            _requested.clear()
        _requested[id(getattr(node, "variable", None))] = current_pass()
        return True


def exactly_needed(edges: Sequence[tuple[Any, int]]) -> tuple[bool, ...]:
    return tuple([node is not None and _is_needed(node) for node, _ in edges])


class Pruner:
    """A small stage stops asking about an input once the engine has raised for it, in the same kind of pass."""

    def __init__(self, stage: Stage, edges: Sequence[bool]) -> None:
        self._is_small = (
            sum(estimate(node.output.type.nbytes) for node in stage.graph.nodes) < _WORTH_AN_EXCEPTION_BYTES
        )
        self._edges = edges
        self._assumed: dict[Any, list[bool]] = {}

    def write(self, source: Source) -> None:
        """Writes the code that sets `needed`, from `ctx` and the `kind` of pass."""
        if not self._is_small:
            source.line(f"needed = {source.call(exactly_needed, 'ctx.next_functions')}")
            return
        asks = [f"assumed[{at}] or {source.call(_will_run, f'edges[{at}][0]')}" for at in range(len(self._edges))]
        needed = listed([ask if is_there else "False" for ask, is_there in zip(asks, self._edges)])
        source.line("edges = ctx.next_functions")
        source.line(f"try: assumed = {source.constant(self._assumed)}[kind]; needed = {needed}")
        source.line(f"except (KeyError, RuntimeError, TypeError): needed = {source.call(self._learn, 'kind', 'edges')}")

    def _learn(self, kind: Any, edges: Sequence[tuple[Any, int]]) -> tuple[bool, ...]:
        assumed, needed = self._assumed.setdefault(kind, [False] * len(edges)), exactly_needed(edges)
        for position, (node, _) in enumerate(edges):
            assumed[position] |= _was_requested(node)
        return tuple([bool(known or asked) for known, asked in zip(assumed, needed)])

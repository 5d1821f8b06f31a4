"""Asks PyTorch's engine which gradients the running backward pass needs.

`needs_input_grad` is fixed in the forward pass. The engine knows better, but raises for a leaf that was asked
for, and an exception takes as long as a small stage. Computing a gradient that isn't needed is never wrong.
"""

from collections.abc import Sequence
from typing import Any

import torch

from stagejit.ir.sizes import estimate
from stagejit.stages.stage import Stage

_WORTH_AN_EXCEPTION_BYTES = 2 << 20

_will_run = torch._C._will_engine_execute_node
_requested: dict[int, int] = {}  # the last backward pass that asked for each leaf, by its id


def _is_needed(node: Any) -> bool:
    leaf, current = id(getattr(node, "variable", None)), torch._C._current_graph_task_id()
    if type(node) is torch._C._functions.AccumulateGrad and _requested.get(leaf) == current:
        return True
    try:
        return _will_run(node)
    except RuntimeError:
        if next(iter(_requested.values()), current) != current:
            _requested.clear()
        _requested[leaf] = current
        return True


def exactly_needed(edges: Sequence[tuple[Any, int]]) -> tuple[bool, ...]:
    return tuple([node is not None and _is_needed(node) for node, _ in edges])


class Pruner:
    """A small stage stops asking about an input once the engine has raised for it, for the same kind of pass."""

    def __init__(self, stage: Stage) -> None:
        work = sum(estimate(node.output.type.nbytes) for node in stage.graph.nodes)
        self._assumed: dict[Any, list[bool]] = {}
        self.needed = self._guessed if work < _WORTH_AN_EXCEPTION_BYTES else lambda kind, edges: exactly_needed(edges)

    def _guessed(self, kind: Any, edges: Sequence[tuple[Any, int]]) -> tuple[bool, ...]:
        assumed = self._assumed.get(kind) or self._assumed.setdefault(kind, [False] * len(edges))
        try:
            return tuple([flag or (edge[0] is not None and _will_run(edge[0])) for flag, edge in zip(assumed, edges)])
        except RuntimeError:
            for position, (node, _) in enumerate(edges):
                try:
                    assumed[position] or node is None or _will_run(node)
                except RuntimeError:
                    assumed[position] = True
            return self._guessed(kind, edges)

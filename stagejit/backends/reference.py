"""The "numpy" back end, which interprets the graph."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from stagejit.backends.counters import TOTALS
from stagejit.backends.interface import KernelCost
from stagejit.ir.evaluation import evaluate_node
from stagejit.ir.graph import Graph, Node
from stagejit.ir.interpreter import Interpreter
from stagejit.ir.primitive import Family


class ReferenceExecutable:
    def __init__(self, graph: Graph, results: int, fuse: bool) -> None:
        self._graph = graph

    def run(self, *arrays: Any, sizes: tuple[int, ...] = ()) -> list[Any]:
        TOTALS.native_calls += 1
        outputs = Interpreter(partial(self._step, sizes=sizes)).run(self._graph, arrays, frees=True)
        return [x.copy() if _is_borrowed(x, arrays) else x for x in outputs]

    def _step(self, node: Node, operands: Sequence[Any], sizes: tuple[int, ...] = ()) -> Sequence[Any]:
        return evaluate_node(node, operands, sizes)

    def profile(self, *arrays: Any) -> list[KernelCost]:
        costs = []

        def step(node: Node, operands: list[Any]) -> Sequence[Any]:
            start = time.perf_counter()
            results = self._step(node, operands)
            seconds = time.perf_counter() - start
            types = [x.type for x in (*node.operands, *node.outputs)]
            is_product, moves = node.family is Family.CONTRACTION, node.family in (Family.VIEW, Family.ASSEMBLY)
            flops = (
                2 * types[-1].size * types[0].shape[-1] if is_product else 0 if moves else max(x.size for x in types)
            )
            name = f"{node.primitive.name} {node.output.type}"
            costs.append(KernelCost(name, seconds, flops, sum(x.nbytes for x in types), is_product))
            return results

        Interpreter(step).run(self._graph, arrays)
        return costs


def _is_borrowed(output: np.ndarray, inputs: tuple[np.ndarray, ...]) -> bool:
    """Whether `output` shares memory with an input, and so must be copied.

    A segment next to an opaque node may be given a device's arrays. Those belong to the tape and are never written to,
    so they are not checked.
    """
    hosted = [x for x in inputs if isinstance(x, np.ndarray)] if isinstance(output, np.ndarray) else ()
    return any(output is x or (output.base is not None and np.may_share_memory(output, x)) for x in hosted)

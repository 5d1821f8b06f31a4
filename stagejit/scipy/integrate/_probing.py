"""Tangents by which an adaptive solver learns whether its steps suit the derivatives too.

The value alone can't tell. It may be easy where its derivative is hard, as when an amplitude is 0 or an integrand is
odd. So every tensor that the callback uses, and that requires grad, is moved in one fixed direction.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from stagejit.closure.node import Closure
from stagejit.eager.engine import history
from stagejit.eager.forward import propagate
from stagejit.eager.handle import read
from stagejit.eager.interception import innermost
from stagejit.eager.placement import constant_like
from stagejit.eager.tape import Edge, PrimitiveNode, TapeNode, Var, new_var, plain_apply
from stagejit.eager.tensor import Tensor, wrap
from stagejit.ir.sizes import substitute
from stagejit.ir.types import Type
from stagejit.ops.shaping import filled


def in_no_special_direction(ones: Any, offset: float = 0) -> Any:
    return np.sin(1 + (np.cumsum(ones).reshape(ones.shape) + offset) ** 2)


def _operand_types(node: TapeNode) -> list[Type]:
    """The other kinds of node have no forward rule, or only move a value."""
    if isinstance(node, Closure):
        return [Type(x.dtype, substitute(x.shape, node.sizes)) for x in node.compiled.stage.graph.inputs]
    return [Type(x.dtype, x.shape) for x in node.operands or ()] if isinstance(node, PrimitiveNode) else []


def probe_tangents(results: Sequence[Tensor], start: int, weight: Any, seeds: Mapping[Edge, Sequence[Var]]) -> Any:
    """The tangents of `results`, whose tape began at the order `start`. It raises if a node has no forward rule.

    Each value from before `start` moves by about `weight`. `seeds` has the tangents of any newer ones.
    """
    innermost().note_requires_grad_read()
    roots, seeds = [read(x).edge for x in results], dict(seeds)
    for node in sorted(history(filter(None, roots), start), key=attrgetter("order")):
        for edge, type in zip(node.edges, _operand_types(node)):
            if edge is not None and edge[0].order < start and edge not in seeds:
                ones = wrap(new_var((filled(plain_apply(), 1, type), None)))
                seeds[edge] = [read((weight * in_no_special_direction(ones, len(seeds) / 7)).astype(type.dtype))]
    (found,) = propagate(seeds, roots, 1, create_graph=False, oldest=start) if seeds else [[None] * len(roots)]
    return [wrap(x or constant_like(0, read(result))) for x, result in zip(found, results)]

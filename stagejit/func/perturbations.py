"""Gives each argument of a transform a place of its own on the tape.

Nested transforms share one tape. If two of them differentiated by the same node, each would pick up the other's terms,
which is known as perturbation confusion. This file also tells whether anything outside a transform could differentiate
its results. If nothing can, the transform needn't record its backward pass.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from stagejit.eager.conversions import TRANSFORMED
from stagejit.eager.interception import innermost
from stagejit.eager.passes.fold import Stub
from stagejit.eager.tape import Edge, TapeNode, Var, new_var, record
from stagejit.ops.arithmetic import copy


class _Perturbation(TapeNode):
    """The node of an argument that didn't require grad. Nothing differentiates by it after its transform returns."""

    __slots__ = ()

    has_own_value = True


def perturbed(var: Var) -> Var:
    """The same value with an edge of its own, so that the gradient by it counts only its uses as this argument."""
    if var.edge is not None:
        return record(copy, var)
    distinct = new_var((innermost().distinct(var.data), None))
    return new_var((innermost().data_for_new_leaf(distinct), (_Perturbation(()), 0)))


@contextmanager
def marked_as_transformed(arguments: Sequence[Var]) -> Iterator[None]:
    """Marks the values as a running transform's arguments, for the length of a block."""
    nodes = {edge[0] for _, edge in arguments if edge}
    try:
        TRANSFORMED.update(nodes)
        yield
    finally:
        TRANSFORMED.difference_update(nodes)


def may_be_differentiated(edges: Iterable[Edge | None]) -> bool:
    """Whether any of these values depends on a running transform's argument, or on a leaf that the user made."""
    unvisited = [edge[0] for edge in edges if edge]
    seen = set(unvisited)
    while unvisited:
        node = unvisited.pop()
        if isinstance(node, Stub):
            node.unfold()
        if node in TRANSFORMED or not (node.edges or type(node) is _Perturbation):
            return True
        for edge in node.edges:
            if edge is not None and edge[0] not in seen:
                seen.add(edge[0])
                unvisited.append(edge[0])
    return False

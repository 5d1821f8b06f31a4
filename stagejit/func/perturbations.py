"""Where a transform's own tape starts, and whether anything outside could differentiate what it computes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from stagejit.eager.conversions import TRANSFORMED
from stagejit.eager.interception import innermost
from stagejit.eager.tape import Edge, TapeNode, Var, new_var, record
from stagejit.ops.arithmetic import copy


class _Perturbation(TapeNode):
    """The start for an argument that required no grad. Once its transform has returned, nobody asks for it."""

    __slots__ = ()


def perturbed(var: Var) -> Var:
    """The same value at a new place on the tape, so that no other use of it is taken for this one."""
    if var.edge is not None:
        return record(copy, var)
    return new_var((innermost().data_for_new_leaf(var), (_Perturbation(()), 0)))


@contextmanager
def watching(edges: Sequence[Edge]) -> Iterator[None]:
    nodes = {node for node, _ in edges}
    try:
        TRANSFORMED.update(nodes)
        yield
    finally:
        TRANSFORMED.difference_update(nodes)


def is_watched(edges: Iterable[Edge | None]) -> bool:
    """Whether a running transform, or any backward pass but a finished transform's, could differentiate these."""
    unvisited = [edge[0] for edge in edges if edge]
    seen = set(unvisited)
    while unvisited:
        node = unvisited.pop()
        if node in TRANSFORMED or not (node.edges or type(node) is _Perturbation):
            return True
        for edge in node.edges:
            if edge is not None and edge[0] not in seen:
                seen.add(edge[0])
                unvisited.append(edge[0])
    return False

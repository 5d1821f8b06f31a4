"""Where the masks of cotangents (`ops/masking.py`) start and end in a graph, so that they can cross its boundary."""

from collections.abc import Collection
from typing import NamedTuple

from stagejit.ir.graph import Graph, Value
from stagejit.ops.masking import Role, leading_to_readers, role_of, starts_masks


def _leading_to_readers(graph: Graph, read: Collection[Value]) -> set[Value]:
    steps = ((role_of(node.primitive), x, node.operands) for node in graph.nodes for x in node.outputs)
    return leading_to_readers(steps, read)


def selections_in(graph: Graph, read: Collection[Value] = ()) -> set[Value]:
    """The results of the selections that start a mask. `read` are the inputs whose masks a rule outside will read."""
    leading = _leading_to_readers(graph, read)
    return {node.output for node in graph.nodes if node.output in leading and role_of(node.primitive) is Role.SELECTS}


class MaskPaths(NamedTuple):
    """What a tape must know of a stage to treat it as it would treat the stage's own operations."""

    inputs_reached: tuple[tuple[int, ...], ...] = ()  # for each output, the inputs that its mask can get back to
    read_outputs: frozenset[int] = frozenset()  # those whose mask can get back to a rule that reads it
    dropping_outputs: frozenset[int] = frozenset()  # those whose mask is of no use
    starts_masks: bool = False  # whether a mask that starts inside can get back to an input


def mask_paths(graph: Graph, active: set[Value]) -> MaskPaths:
    """`active` are the values that require grad."""
    reached = {value: 1 << position for position, value in enumerate(graph.inputs) if value in active}  # as bit sets
    dropping: set[Value] = set()
    starts = False
    for node in graph.nodes:
        if role_of(node.primitive) is Role.DROPS:
            dropping.update(node.outputs)
        elif role_of(node.primitive) is not Role.READS and not active.isdisjoint(node.outputs):
            bits = 0
            for operand in node.operands:
                bits |= reached.get(operand, 0)
            reached.update(dict.fromkeys(active.intersection(node.outputs), bits))
            starts = starts or (bits != 0 and starts_masks(node.primitive, node.attrs))
    read = _leading_to_readers(graph, ()) & active
    return MaskPaths(
        tuple(_positions(reached.get(value, 0)) for value in graph.outputs),
        frozenset(index for index, value in enumerate(graph.outputs) if value in read),
        frozenset(index for index, value in enumerate(graph.outputs) if value in dropping),
        starts or any(reached.get(value) for value in (selections_in(graph) if read else ())),
    )


def _positions(bits: int) -> tuple[int, ...]:
    return tuple(position for position in range(bits.bit_length()) if bits >> position & 1) if bits else ()

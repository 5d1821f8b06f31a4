"""Describes a part of the tape apart from its arrays, and reads such a description back.

Each pass that may have a plan is described, so an outline is a few flat lists, which are quick to make and to compare.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from stagejit.eager.tape import Edge, TapeNode, new_type
from stagejit.ir.types import Type

# A node's *place* is its position among the described nodes. The other nodes that their edges lead to come after them.
Link = tuple[int, int]  # an edge, with a place instead of the node


class Outline(NamedTuple):
    """structure: all that doesn't depend on sizes. For each node it has, in this order:

    - its class, its label, and its numbers of edges and of held items;
    - for each edge, None if it is null, and otherwise a place and an output;
    - for each held item, None if that is what it is, the number of an array that has come before, or else its class
      and its dtype.

    shapes: one for each dtype in the structure.
    settings: one for each node. Labels, settings and held items are those of `TapeNode.contents`.
    """

    structure: list[Any]
    shapes: list[Any]
    settings: list[Any]


class Description(NamedTuple):
    """An outline, and what fills it."""

    outline: Outline
    arrays: list[Any]  # each only once
    nodes: list[TapeNode]  # by place


class Entry(NamedTuple):
    """What an outline says about one node."""

    kind: type[TapeNode]
    label: Any
    settings: Any
    links: list[Link | None]
    held: list[Any]


def describe(nodes: Sequence[TapeNode]) -> Description:
    """The `nodes` are in order."""
    structure: list[Any] = []
    shapes, all_settings, placed = [], [], [*nodes]
    places = dict(zip(nodes, count()))
    arrays: list[Any] = []
    numbers: dict[int, int] = {}  # of the arrays, by their ids
    for node in nodes:
        label, settings, held = node.contents()
        all_settings.append(settings)
        edges = node.edges
        structure += type(node), label, len(edges), len(held)
        for edge in edges:
            if edge is None:
                structure.append(None)
                continue
            source, output = edge
            if (place := places.get(source)) is None:
                place = places[source] = len(placed)
                placed.append(source)
            structure.append(place)
            structure.append(output)
        for item in held:
            if item is None:
                structure.append(None)
                continue
            if type(item) is not Type:
                if (key := id(item)) in numbers:
                    structure.append(numbers[key])
                    continue
                numbers[key] = len(arrays)
                arrays.append(item)
            structure.append(type(item))
            structure.append(item.dtype)
            shapes.append(item.shape)
    return tuple.__new__(Description, (tuple.__new__(Outline, (structure, shapes, all_settings)), arrays, placed))


def entries(outline: Outline, next_array: Callable[[type, Type], Any]) -> Iterator[Entry]:
    """`next_array` is called for each of the outline's arrays in turn, with its class and its type, and supplies it."""
    word, shapes = iter(outline.structure).__next__, iter(outline.shapes)
    arrays: list[Any] = []

    def held_item(first: Any) -> Any:
        if first is None or type(first) is int:
            return None if first is None else arrays[first]
        item_type = new_type((word(), next(shapes)))
        if first is Type:
            return item_type
        arrays.append(next_array(first, item_type))
        return arrays[-1]

    for settings in outline.settings:
        kind, label, edge_count, held_count = word(), word(), word(), word()
        links = [None if (place := word()) is None else (place, word()) for _ in range(edge_count)]
        yield Entry(kind, label, settings, links, [held_item(word()) for _ in range(held_count)])


def filled_entries(outline: Outline, arrays: Sequence[Any]) -> Iterator[Entry]:
    remaining = iter(arrays)
    return entries(outline, lambda _class, _type: next(remaining))


def edges_between(links: Sequence[Link | None], nodes: Any) -> list[Edge | None]:
    """`nodes` gives the node at each place."""
    return [link and (nodes[link[0]], link[1]) for link in links]

"""Generates a function that describes a tape of one known structure, and turns down any other.

It follows the edges that it expects from the roots, so it needs no search, no sorting and no loop. For a short pass,
those would take several times as long as the plan's native call.
"""

from collections.abc import Callable, Sequence
from typing import Any

from stagejit.eager.passes.outline import Description, Entry, Outline, entries
from stagejit.eager.passes.twin import PassArguments
from stagejit.ir.types import Type
from stagejit.source import Source

Recogniser = Callable[[PassArguments], Description | None]


class _Array:
    """Stands for one of the outline's arrays."""

    def __init__(self, kind: type, array_type: Type) -> None:
        self.kind, self.dtype = kind, array_type.dtype


class _Writer(Source):
    def __init__(self, described: Sequence[Entry]) -> None:
        super().__init__("recognise", "arguments")
        self._described = described
        self.nodes = {len(described) - 1: "arguments"}  # the variable for each place
        self.arrays: dict[_Array, str] = {}
        self.shapes: list[str] = []
        self.settings: list[str] = []

    def require(self, condition: str) -> None:
        self.line(f"if not ({condition}): return None")

    def items(self, sequence: str, count: int) -> list[str]:
        sequence = self.assign(sequence)
        self.require(f"len({sequence}) == {count}")
        return self.unpack(sequence, count) if count else []

    def follow_edges(self) -> None:
        """Gives each node a variable at the first edge to it, and requires that its other edges lead there too."""
        pending = list(self.nodes)
        for place in pending:
            node, entry = self.nodes[place], self._described[place]
            self.require(f"type({node}) is {self.constant(entry.kind)}")
            for edge, link in zip(self.items(f"{node}.edges", len(entry.links)), entry.links):
                if link is None:
                    self.require(f"{edge} is None")
                    continue
                source, output = link
                self.require(f"{edge} and {edge}[1] == {output:d}")
                if source in self.nodes:
                    self.require(f"{edge}[0] is {self.nodes[source]}")
                else:
                    self.nodes[source] = self.assign(f"{edge}[0]")
                    pending += [source] if source < len(self._described) else []

    def check_orders(self) -> None:
        """This also proves that the nodes are distinct, and that the pass ends where the outline does.

        A root or an edge leads beyond the outline only in a pass with targets, and then the first node is the oldest
        target. A node that is older still can't lead to a target, so the pass stops there. The node that a cotangent
        comes from may be of any age, since the pass doesn't follow a cotangent's edge.
        """
        *others, arguments = self._described
        orders = [f"{self.nodes[place]}.order" for place in range(len(others))]
        self.require(" < ".join(orders))
        links = [*arguments.links[: len(arguments.held)], *(link for entry in others for link in entry.links)]
        for place in {link[0] for link in links if link and link[0] > len(others)}:
            self.require(f"{self.nodes[place]}.order < {orders[0]}")

    def read_contents(self) -> None:
        for place, entry in enumerate(self._described):
            if entry.label is None:  # its class has no contents
                self.settings.append("()")
                continue
            label, settings, held = self.unpack(f"{self.nodes[place]}.contents()", 3)
            self.require(f"{label} == {self.constant(entry.label)}")
            self.settings.append(settings)
            for name, item in zip(self.items(held, len(entry.held)), entry.held):
                self._check_item(name, item)

    def _check_item(self, name: str, item: Any) -> None:
        """One array of the outline must be one on the tape. Two may be one there, since a plan only reads them."""
        if item is None or (isinstance(item, _Array) and item in self.arrays):
            self.require(f"{name} is {item and self.arrays[item]}")
            return
        if isinstance(item, _Array):
            self.arrays[item] = name
        kind = item.kind if isinstance(item, _Array) else Type
        self.require(f"type({name}) is {self.constant(kind)} and {name}.dtype == {self.constant(item.dtype)}")
        self.shapes.append(f"{name}.shape")

    def new(self, kind: type, *fields: str) -> str:
        return self.call(tuple.__new__, self.constant(kind), f"({', '.join(fields)})")


def recogniser(outline: Outline) -> Recogniser:
    """The function describes the pass, or gives None. Its caller still has to compare the shapes and the settings."""
    writer = _Writer(list(entries(outline, _Array)))
    writer.follow_edges()
    writer.check_orders()
    writer.read_contents()
    nodes = [writer.nodes[place] for place in sorted(writer.nodes)]
    shapes, settings, arrays, places = (
        f"[{', '.join(names)}]" for names in (writer.shapes, writer.settings, writer.arrays.values(), nodes)
    )
    found = writer.new(Outline, writer.constant(outline.structure), shapes, settings)
    writer.line(f"return {writer.new(Description, found, arrays, places)}")
    return writer.build()

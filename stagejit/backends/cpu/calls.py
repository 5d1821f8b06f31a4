"""A call of a kernel, before its buffers have addresses."""

from typing import NamedTuple, Protocol

from stagejit.backends.cpu.assembly import Function
from stagejit.ir.sizes import estimate, least


class Spec(Protocol):
    """Everything that a kernel's code depends on. It is hashable, and equal specs share one kernel."""

    def __hash__(self) -> int: ...

    def render(self) -> Function:
        """A function of two tables of words, dynamic and static, that returns 0 unless it fails."""


class Extent(NamedTuple):
    """`fixed`, plus multiples of the tile's row count and of its first row."""

    fixed: int
    per_row: int = 0
    per_start: int = 0

    def least(self, tile: "TileSizes") -> int:
        """No launch is empty, even where the bounds of a product of its sizes are too loose to show that."""
        return max(1, least(self.fixed + self.per_row * tile.least))

    def usual(self, tile: "TileSizes") -> int:
        return estimate(self.fixed + self.per_row * tile.usual)

    def times(self, factor: int) -> "Extent":
        return Extent(self.fixed * factor, self.per_row * factor)


class TileSizes(NamedTuple):
    """The fewest and the usual rows of a tile."""

    least: int = 1
    usual: int = 1


class Call(NamedTuple):
    """Its dynamic arguments are the launch's operands and then `extents`."""

    spec: Spec
    extents: tuple[Extent, ...]
    static: tuple[int, ...]

"""A call of a kernel, before its buffers have addresses."""

from typing import NamedTuple, Protocol

from stagejit.backends.cpu.assembly import Function
from stagejit.ir.sizes import estimate, least


class Spec(Protocol):
    """Everything that a kernel's code depends on. It is hashable, and equal specs share one kernel."""

    def __hash__(self) -> int: ...

    def render(self) -> Function:
        """Generates the kernel.

        It takes two tables of words, its dynamic and static arguments, and returns 0 on success.
        """


class Extent(NamedTuple):
    """A loop's extent within a tile: `fixed + per_row * (the tile's rows) + per_start * (the tile's first row)`."""

    fixed: int
    per_row: int = 0
    per_start: int = 0

    def least(self, tile: "TileSizes") -> int:
        """A lower bound of the extent. It is at least 1, since no launch is empty, whatever the sizes' bounds allow."""
        return max(1, least(self.fixed + self.per_row * tile.least))

    def usual(self, tile: "TileSizes") -> int:
        return estimate(self.fixed + self.per_row * tile.usual)

    def times(self, factor: int) -> "Extent":
        return Extent(self.fixed * factor, self.per_row * factor)


class TileSizes(NamedTuple):
    """The number of rows in the smallest tile, and in a typical one."""

    least: int = 1
    usual: int = 1


class Call(NamedTuple):
    """A kernel's spec and arguments. The dynamic arguments are the launch's operands, followed by `extents`."""

    spec: Spec
    extents: tuple[Extent, ...]
    static: tuple[int, ...]

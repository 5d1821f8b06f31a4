"""Chooses the launches that one block of a GPU can run: on a tile of their rows, or whole if they are small."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from stagejit.backends.cupy.loop_schedule import reach
from stagejit.fuse.loop_ir import Launch, Loop, Product
from stagejit.fuse.regions import Region, RegionFinder, axes_by_preference
from stagejit.ir.sizes import Size, estimate, exact_quotient

_WIDEST_LOOP = 4096  # points for each row
_WIDEST_PRODUCT = 128 * 128  # multiplications for each row; cuBLAS is faster at wider products
_FARTHEST_STRIDE = 1 << 18  # from row to row, so that 32 bits can index the tallest tile
_FARTHEST_REACH = 1 << 29  # within a row
_MOST_SMALL_CYCLES = 4000  # about the time between two launches
_MOST_SMALL_TERMS = 2048  # of one sum, which a single warp adds up
_MEAN_CYCLES_WORTH_TILING = 600  # below it, the launches that a region adds take longer than one block would


def block_cycles(launch: Launch) -> float:
    """A rough estimate of the time that one block takes for the whole launch."""
    per_point = launch.cost / 2 + len(launch.operands) if isinstance(launch, Loop) else 1
    return estimate(launch.points) * per_point / 64


def _can_be_built_in(launch: Launch, axis: int | None) -> bool:
    """Whether a device function can have the launch's layout as constants, all but the extent of `axis`."""
    if not isinstance(launch, Loop | Product):
        return False
    shape = [1 if at == axis else extent for at, extent in enumerate(launch.shape)]
    numbers = [*shape, *(n for x in launch.operands for n in (*x.strides, x.offset, x.indirect and x.indirect.stride))]
    if any(isinstance(number, Size) for number in numbers):
        return False
    return all(
        reach(shape, x._replace(indirect=None)) < _FARTHEST_REACH
        and (axis is None or abs(x.strides[axis]) < _FARTHEST_STRIDE)
        for x in launch.operands
    )


def is_small(launch: Launch) -> bool:
    """Whether one block runs all of it in less time than a launch of its own would take."""
    if not _can_be_built_in(launch, None) or block_cycles(launch) > _MOST_SMALL_CYCLES:
        return False
    return math.prod(launch.shape[axis] for axis in launch.reduced) <= _MOST_SMALL_TERMS


def _is_narrow(launch: Launch, rows: int) -> bool:
    width = exact_quotient(launch.points, rows)
    return isinstance(width, int) and width <= (_WIDEST_LOOP if isinstance(launch, Loop) else _WIDEST_PRODUCT)


class _Finder(RegionFinder):
    def __init__(self, launches: Sequence[Launch]) -> None:
        super().__init__()
        self._axes = {
            launch: [
                axis
                for axis in axes_by_preference(launch)
                if _can_be_built_in(launch, axis) and _is_narrow(launch, launch.shape[axis])
            ]
            for launch in launches
        }
        cycles: dict[int, list[float]] = defaultdict(list)
        for launch, axes in self._axes.items():
            if axes:
                cycles[launch.shape[axes[0]]].append(block_cycles(launch))
        self._mean_cycles = {rows: fmean(each) for rows, each in cycles.items()}
        for launch in launches:
            self.place(launch)

    def tileable_axes(self, launch: Launch) -> list[int]:
        return self._axes[launch]

    def is_worth_a_region(self, launch: Launch, rows: int) -> bool:
        return self._mean_cycles[rows] >= _MEAN_CYCLES_WORTH_TILING or not is_small(launch)

    def may_join(self, launch: Launch, axis: int, region: Region) -> bool:
        multiple = exact_quotient(launch.shape[axis], region.rows)
        return (
            isinstance(multiple, int)
            and _is_narrow(launch, region.rows)
            and all(abs(x.strides[axis]) * multiple < _FARTHEST_STRIDE for x in launch.operands)
        )


def find_regions(launches: Sequence[Launch]) -> list[Region]:
    """Groups the launches into regions, in an order in which they can run. Every product must be of floats."""
    return _Finder(launches).regions()

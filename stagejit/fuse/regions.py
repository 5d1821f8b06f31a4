"""Sorts launches into regions: runs of work, products included, in which rows are independent.

A region can run all of its launches on one tile of rows before the next, on any thread of a processor or any block
of a GPU. Whether two launches may share one is read off their strides alone. Time is divided into numbered phases:
even ones hold serial launches and odd ones hold regions, and each launch takes the earliest phase that it can.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from stagejit.fuse.loop_ir import BATCH, COLUMNS, INNER, ROWS, Access, Buffer, Launch, Product, Store
from stagejit.ir.sizes import UndecidedError, estimate, exact_quotient, least


class Member(NamedTuple):
    launch: Launch
    axis: int | None  # that runs over the region's rows


@dataclass(eq=False)
class Region:
    phase: int
    rows: int  # 1 for a serial one
    members: list[Member] = field(default_factory=list)


class Write(Enum):
    """What a tile does to a buffer."""

    OWN_ROWS = "fills its own rows"
    PARTIAL = "adds to an accumulator, which is complete only after the region"
    OTHER = "fills a part that other tiles may need"


def stays_in_rows(launch: Launch, access: Access, axis: int) -> bool:
    """Whether step i along `axis` touches only the i-th of as many equal pieces of the buffer."""
    stride = access.strides[axis]
    if access.indirect or stride * launch.shape[axis] != access.buffer.size:
        return False
    spans = [(size - 1) * step for other, (size, step) in enumerate(zip(launch.shape, access.strides)) if other != axis]
    try:
        return (
            access.offset + sum(x for x in spans if x < 0) >= 0
            and access.offset + sum(x for x in spans if x > 0) < stride
        )
    except UndecidedError:
        return False


def write_kind(launch: Launch, store: Store, axis: int) -> Write:
    access = launch.operands[store.operand]
    if store.combine and not store.is_pointwise and (axis in launch.reduced or access.indirect):
        return Write.PARTIAL
    return Write.OWN_ROWS if stays_in_rows(launch, access, axis) else Write.OTHER


def axes_by_preference(launch: Launch) -> list[int]:
    """The axes of a loop or a product that could run over rows, the likeliest first."""
    shape = list(map(estimate, launch.shape))
    if isinstance(launch, Product):
        axes = [BATCH, INNER, ROWS] if shape[INNER] >= 8 * max(shape[ROWS], shape[COLUMNS]) else [BATCH, ROWS, INNER]
    else:
        longest = max(shape, default=0)
        axes = sorted(range(len(shape)), key=lambda axis: shape[axis] * 64 < min(longest, 1024))
    return [axis for axis in axes if least(launch.shape[axis]) > 1]


class RegionFinder(ABC):
    """Takes a stage's launches in order. A back end's subclass says which of them are worth tiling, and how."""

    def __init__(self) -> None:
        self._regions: dict[tuple[int, int], Region] = {}
        self._writes: dict[Buffer, set[tuple[Region, Write]]] = {}  # in the last phase that wrote each

    @abstractmethod
    def tileable_axes(self, launch: Launch) -> list[int]:
        """The axes along which the back end can divide this launch, the best first."""

    @abstractmethod
    def is_worth_a_region(self, launch: Launch, rows: int) -> bool:
        """Whether a launch that can't join the region before it should start another, or else run serially."""

    def may_join(self, launch: Launch, axis: int, region: Region) -> bool:
        return exact_quotient(launch.shape[axis], region.rows) is not None

    def first_phase(self, launch: Launch) -> int:
        """The earliest phase in which this launch may start a region."""
        return 1

    def choose(self, launch: Launch) -> tuple[int, int, int | None]:
        """The phase, the rows and the axis that `place` would give this launch."""
        earlier = [
            (x, *write) for x, access in enumerate(launch.operands) for write in self._writes.get(access.buffer, ())
        ]
        phase = max([region.phase for _, region, _ in earlier], default=0)
        latest = [each for each in earlier if each[1].phase == phase]
        axes = self.tileable_axes(launch)
        if phase % 2:
            region = latest[0][1]
            if all(other is region for _, other, _ in latest):
                for axis in axes:
                    if self.may_join(launch, axis, region) and _can_follow(launch, axis, latest):
                        return phase, region.rows, axis
            phase += 1
        if axes and self.is_worth_a_region(launch, rows := launch.shape[axes[0]]):
            return max(phase + 1, self.first_phase(launch)), rows, axes[0]
        return phase, 1, None

    def place(self, launch: Launch) -> None:
        phase, rows, axis = self.choose(launch)
        region = self._regions.setdefault((phase, rows), Region(phase, rows))
        region.members.append(Member(launch, axis))
        for store in launch.stores:
            buffer = launch.operands[store.operand].buffer
            same_phase = {write for write in self._writes.get(buffer, ()) if write[0].phase == phase}
            self._writes[buffer] = {
                *same_phase,
                (region, Write.OTHER if axis is None else write_kind(launch, store, axis)),
            }

    def regions(self) -> list[Region]:
        """In an order in which they can run."""
        return sorted(self._regions.values(), key=lambda region: region.phase)


def _can_follow(launch: Launch, axis: int, writes: Iterable[tuple[int, Region, Write]]) -> bool:
    """Whether a tile of `launch` needs only what the same tile of these writes has done."""
    stores = {store.operand: store for store in launch.stores}
    for position, _, kind in writes:
        if position in stores:
            if kind is Write.OTHER or write_kind(launch, stores[position], axis) is not kind:
                return False
        elif kind is not Write.OWN_ROWS or not stays_in_rows(launch, launch.operands[position], axis):
            return False
    return True


def kept_within_tiles(members: Iterable[Member], private: set[Buffer]) -> list[Buffer]:
    """Those of the `private` buffers of which each tile touches only its own rows, so that no tile needs the whole."""
    uses = [(launch, access, axis or 0) for launch, axis in members for access in launch.operands]
    crossing = {access.buffer for launch, access, axis in uses if not stays_in_rows(launch, access, axis)}
    return list(dict.fromkeys(x.buffer for _, x, _ in uses if x.buffer in private and x.buffer not in crossing))

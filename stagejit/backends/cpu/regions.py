"""Sorts launches into regions: runs of work, products included, in which rows are independent.

A region can run all of its launches on one tile of rows before the next, on any thread. Whether two
launches may share one is read off their strides alone. Time is divided into numbered phases: even ones
hold serial launches and odd ones hold regions, and each launch takes the earliest phase that it can.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from stagejit.backends.cpu import product_schedule as products
from stagejit.backends.cpu import routines
from stagejit.backends.cpu.product_schedule import Pack, PackedProduct
from stagejit.backends.cpu.target import Target
from stagejit.fuse.loop_ir import (
    BATCH,
    COLUMNS,
    INNER,
    LEFT,
    OUT,
    RIGHT,
    ROWS,
    Access,
    Buffer,
    Launch,
    Loop,
    Product,
    Routine,
    Store,
)
from stagejit.ir.sizes import UndecidedError, estimate, exact_quotient, least

CYCLES_PER_THREAD = 12_000  # less work than this is not worth handing to a thread
_CHEAP_ACCUMULATOR_BYTES = 128 << 10
_TERMS_WORTH_ACCUMULATORS = 256  # for fewer, clearing and adding up the copies takes longer than the product
_TINY_BYTES = 8 << 10
_WORTH_PACKING_BYTES, _ROWS_WORTH_PACKING = 16 << 10, 128
_FIRST_ROW_PHASE = 3  # phase 1 is left to packing, so that waiting for it doesn't split a region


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


def cycles(launch: Launch, target: Target) -> float:
    """A rough estimate, good enough to compare with the cost of a thread."""
    if isinstance(launch, Routine):
        return estimate(launch.points) * routines.operations(launch)
    lanes = target.lanes(max(4, launch.operands[0].buffer.dtype.itemsize))
    per_vector = (
        launch.cost / 2 + len(launch.operands) if isinstance(launch, Loop) else 4 if isinstance(launch, Pack) else 0.6
    )
    return estimate(launch.points) * per_vector / lanes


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
    if store.combine and (axis in launch.reduced or access.indirect):
        return Write.PARTIAL
    return Write.OWN_ROWS if stays_in_rows(launch, access, axis) else Write.OTHER


def _tileable_axes(launch: Launch) -> list[int]:
    """In order of preference."""
    shape = list(map(estimate, launch.shape))
    if isinstance(launch, Pack):
        axes = [0]
    elif isinstance(launch, Routine):
        axes = [] if routines.is_serial(launch) else [0]
    elif isinstance(launch, PackedProduct):
        axes = [BATCH, ROWS]
    elif isinstance(launch, Product):
        axes = [BATCH, INNER, ROWS] if shape[INNER] >= 8 * max(shape[ROWS], shape[COLUMNS]) else [BATCH, ROWS, INNER]
    else:
        longest = max(shape, default=0)
        axes = sorted(range(len(shape)), key=lambda axis: shape[axis] * 64 < min(longest, 1024))
    return [axis for axis in axes if least(launch.shape[axis]) > 1 and _affords_accumulators(launch, axis)]


def _affords_accumulators(launch: Launch, axis: int) -> bool:
    """Each thread gets a copy of what is accumulated, which must be small beside the operands."""
    written = {store.operand for store in launch.stores}
    copied = sum(
        estimate(launch.operands[x.operand].buffer.nbytes)
        for x in launch.stores
        if write_kind(launch, x, axis) is Write.PARTIAL
    )
    if copied <= _CHEAP_ACCUMULATOR_BYTES:
        return True
    return 4 * copied <= sum(
        launch.footprint(x) for position, x in enumerate(launch.operands) if position not in written
    )


class _Sorter:
    def __init__(self, launches: list[Launch], target: Target) -> None:
        self._target = target
        self.regions: dict[tuple[int, int], Region] = {}
        self._writes: dict[Buffer, set[tuple[Region, Write]]] = {}  # in the last phase that wrote each
        self._copies: dict[Any, Access] = {}
        self._cycles: Counter[int] = Counter()  # of all the work over each number of rows
        self._rows_against: Counter[Access] = Counter()  # each right operand
        self._terms: Counter[Buffer] = Counter()  # that products add to each element of a result
        for launch in launches:
            for axis in _tileable_axes(launch)[:1]:
                self._cycles[launch.shape[axis]] += int(cycles(launch, target))
            if isinstance(launch, Product):
                self._terms[launch.operands[OUT].buffer] += estimate(launch.shape[INNER])
                self._rows_against[launch.operands[RIGHT]] += estimate(launch.shape[ROWS])
        for launch in launches:
            if isinstance(launch, Routine):
                launch = routines.with_workspace(launch)
            self._place(self._prepared(launch) if isinstance(launch, Product) else launch)

    def _copied(self, key: Any, make: Callable[[], tuple[Launch, Access]]) -> Access:
        if key not in self._copies:
            launch, self._copies[key] = make()
            self._place(launch)
        return self._copies[key]

    def _prepared(self, product: Product) -> Launch:
        """Gives the right operand a layout that suits the kernel, once for all the products that share it."""
        right, (batch, rows, columns, inner) = product.operands[RIGHT], product.shape
        key = (right, batch, columns, inner)
        if products.is_thin(product):
            if product.operands[LEFT].strides[INNER] == 1 and right.strides[INNER] not in (0, 1) and estimate(rows) > 8:
                relaid = self._copied((key, INNER), partial(products.relaid_right, product, (COLUMNS, INNER)))
                product = products.with_right(product, relaid)
            return products.as_loop(product)
        in_order = right.strides[COLUMNS] == 1
        if batch == 1 and isinstance(columns, int) and self._choose(product)[2] != INNER:
            dtype = right.buffer.dtype
            panel = products.choose_panel(dtype, min(estimate(rows), 48), columns, self._target)
            large = estimate(inner) * columns * dtype.itemsize > _WORTH_PACKING_BYTES and columns > panel.width
            if not in_order or (large and self._rows_against[right] >= _ROWS_WORTH_PACKING):
                packed = self._copied((key, panel), partial(products.packed_right, product, panel))
                return products.with_right(product, packed, panel)
        elif not in_order:
            relaid = self._copied((key, COLUMNS), partial(products.relaid_right, product, (INNER, COLUMNS)))
            return products.with_right(product, relaid)
        return product

    def _choose(self, launch: Launch) -> tuple[int, int, int | None]:
        """The phase, the rows and the axis."""
        earlier = [
            (x, *write) for x, access in enumerate(launch.operands) for write in self._writes.get(access.buffer, ())
        ]
        phase = max([region.phase for _, region, _ in earlier], default=0)
        latest = [each for each in earlier if each[1].phase == phase]
        axes = _tileable_axes(launch)
        if isinstance(launch, Product) and self._terms[launch.operands[OUT].buffer] < _TERMS_WORTH_ACCUMULATORS:
            axes = [axis for axis in axes if axis != INNER or launch.footprint(launch.operands[OUT]) <= _TINY_BYTES]
        if phase % 2:
            region = latest[0][1]
            if all(other is region for _, other, _ in latest) and not isinstance(launch, Pack):
                for axis in axes:
                    if exact_quotient(launch.shape[axis], region.rows) is not None and _can_follow(
                        launch, axis, latest
                    ):
                        return phase, region.rows, axis
            phase += 1
        if axes:
            rows = launch.shape[axes[0]]
            if max(self._cycles[rows], cycles(launch, self._target)) >= 2 * CYCLES_PER_THREAD:
                return max(phase + 1, 1 if isinstance(launch, Pack) else _FIRST_ROW_PHASE), rows, axes[0]
        return phase, 1, None

    def _place(self, launch: Launch) -> None:
        phase, rows, axis = self._choose(launch)
        region = self.regions.setdefault((phase, rows), Region(phase, rows))
        region.members.append(Member(launch, axis))
        for store in launch.stores:
            buffer = launch.operands[store.operand].buffer
            same_phase = {write for write in self._writes.get(buffer, ()) if write[0].phase == phase}
            self._writes[buffer] = {
                *same_phase,
                (region, Write.OTHER if axis is None else write_kind(launch, store, axis)),
            }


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


def find_regions(launches: list[Launch], target: Target) -> list[Region]:
    """In an order in which they can run."""
    return sorted(_Sorter(launches, target).regions.values(), key=lambda region: region.phase)

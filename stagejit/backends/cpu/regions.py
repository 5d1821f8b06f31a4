"""Chooses the regions of independent rows that the processor's threads share, and lays out their products' factors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from stagejit.backends.cpu import product_schedule as products
from stagejit.backends.cpu import routines
from stagejit.backends.cpu.product_schedule import Pack, PackedProduct
from stagejit.backends.cpu.target import Target
from stagejit.backends.cpu.threads import POOL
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
    Repeat,
    Routine,
)
from stagejit.fuse.regions import Region, RegionFinder, Write, axes_by_preference, write_kind
from stagejit.ir.sizes import estimate, least
from stagejit.stages.loops.form import LENGTH

CYCLES_PER_THREAD = 12_000  # less work than this is not worth handing to a thread
_CYCLES_PER_STEP = 50
_CHEAP_ACCUMULATOR_BYTES = 128 << 10
_TERMS_WORTH_ACCUMULATORS = 256  # for fewer, clearing and adding up the copies takes longer than the product
_TINY_BYTES = 8 << 10
_WORTH_PACKING_BYTES, _ROWS_WORTH_PACKING = 16 << 10, 128
_WORTH_COPYING_BYTES, _FEWEST_COPYING_ROWS, _TOO_MANY_COPYING_ROWS = 128 << 10, 16, 200
_PAGE_BYTES = 4096
_SHORT_STACK, _LARGE_SIDE = 32, 192
# Regions over rows start at this phase. Phase 1 is kept for packing, so that waiting for it doesn't split a region.
_FIRST_ROW_PHASE = 3


def cycles(launch: Launch, target: Target) -> float:
    """Roughly estimates a launch's cycles, well enough to decide whether it is worth another thread."""
    if isinstance(launch, Repeat):
        each = iteration_cycles(launch.body.launches, target)
        return each * estimate(launch.scan.length) if launch.scan.bound == LENGTH else each
    if isinstance(launch, Routine):
        return estimate(launch.points) * routines.operations(launch)
    lanes = target.lanes(max(4, launch.operands[0].buffer.dtype.itemsize))
    per_vector = (
        launch.cost / 2 + len(launch.operands) if isinstance(launch, Loop) else 4 if isinstance(launch, Pack) else 0.6
    )
    return estimate(launch.points) * per_vector / lanes


def iteration_cycles(launches: Iterable[Launch], target: Target) -> float:
    """Those of one run of a loop's body, where even the smallest launch counts."""
    return _CYCLES_PER_STEP + sum(cycles(launch, target) + _CYCLES_PER_STEP for launch in launches)


def _tileable_axes(launch: Launch) -> list[int]:
    """The axes along which a launch may be divided into tiles, in order of preference."""
    if isinstance(launch, Pack):
        axes = [0]
    elif isinstance(launch, Routine):
        axes = [] if routines.is_serial(launch) else [0]
    elif isinstance(launch, PackedProduct):
        axes = [BATCH, ROWS]
    else:
        axes = axes_by_preference(launch)
    return [axis for axis in axes if least(launch.shape[axis]) > 1 and _affords_accumulators(launch, axis)]


def _affords_accumulators(launch: Launch, axis: int) -> bool:
    """Whether tiling along `axis` is affordable, given that each thread needs its own copy of every sum over it."""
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


class Surroundings:
    """What the launches of a loop's body know about the loop. Those of a whole stage get the defaults.

    fixed: the arguments that are the same in every iteration.
    runs: about how often the launches run.
    weight: by how much to multiply their work, when deciding whether it is worth several threads.
    """

    def __init__(self, fixed: Collection[Buffer] = (), runs: int = 1, weight: int = 1, arguments: int = 0) -> None:
        self.fixed, self.runs, self.weight, self._arguments = set(fixed), runs, weight, arguments
        self.added: list[Buffer] = []  # the body's further arguments, in order
        self.before: list[Launch] = []  # these run once before the loop, on the body's arguments
        self.after: list[Launch] = []

    def add_argument(self, buffer: Buffer) -> None:
        buffer.argument = self._arguments + len(self.added)
        self.added.append(buffer)

    def hoists(self, copy: Launch) -> bool:
        """Moves a launch that copies its second operand to its first out of the loop, if that changes nothing."""
        target, source = (access.buffer for access in copy.operands)
        if is_hoisted := source in self.fixed or (bool(self.fixed) and source.constant is not None):
            self.add_argument(target)
            self.fixed.add(target)
            self.before.append(copy)
        return is_hoisted


def _one_by_one(launch: Launch) -> list[Launch]:
    """Splits a short stack of large products, so that each has its right operand packed and its rows shared out."""
    if not isinstance(launch, Product) or not all(isinstance(size, int) for size in launch.shape):
        return [launch]
    batch, rows, columns, inner = launch.shape
    # A long inner axis could be tiled instead, and its accumulators would stand for the whole stack's result.
    if not (1 < batch <= _SHORT_STACK and min(rows, columns, inner) >= _LARGE_SIDE and inner < 4 * min(rows, columns)):
        return [launch]

    def item(x: Access, index: int) -> Access:
        return x._replace(strides=(0, *x.strides[1:]), offset=x.offset + index * x.strides[BATCH])

    items = [tuple(item(x, index) for x in launch.operands) for index in range(batch)]
    return [replace(launch, shape=(1, rows, columns, inner), operands=operands) for operands in items]


class _Finder(RegionFinder):
    def __init__(self, launches: list[Launch], target: Target, threads: int, surroundings: Surroundings) -> None:
        super().__init__()
        self._target, self._threads, self._surroundings = target, threads, surroundings
        self._copies: dict[Any, Access] = {}
        self._cycles: Counter[int] = Counter()  # for each row count, the cycles of all the launches over it
        self._rows_by_right_operand: Counter[Access] = Counter()  # for each right operand, the rows that it multiplies
        self._terms: Counter[Buffer] = Counter()  # for each result, the terms that products add to an element
        for launch in launches:
            for axis in _tileable_axes(launch)[:1]:
                self._cycles[launch.shape[axis]] += int(cycles(launch, target))
            if isinstance(launch, Product):
                self._terms[launch.operands[OUT].buffer] += surroundings.weight * estimate(launch.shape[INNER])
                runs = surroundings.runs if launch.operands[RIGHT].buffer in surroundings.fixed else 1
                self._rows_by_right_operand[launch.operands[RIGHT]] += runs * estimate(launch.shape[ROWS])
        for launch in launches:
            if isinstance(launch, Routine):
                launch = routines.with_workspace(launch)
            self.place(self._prepared(launch) if isinstance(launch, Product) else launch)

    def _copied(self, key: Any, make: Callable[[], tuple[Launch, Access]]) -> Access:
        if key not in self._copies:
            launch, self._copies[key] = make()
            if not self._surroundings.hoists(launch):
                self.place(launch)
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
        if batch == 1 and isinstance(columns, int) and self.choose(product)[2] != INNER:
            dtype = right.buffer.dtype
            panel = products.choose_panel(dtype, min(estimate(rows), 48), columns, self._target)
            large = estimate(inner) * columns * dtype.itemsize > _WORTH_PACKING_BYTES and columns > panel.width
            if in_order and large and self._packs_for_itself(product):
                return products.CopyingProduct(**vars(product))
            if not in_order or (large and self._rows_by_right_operand[right] >= _ROWS_WORTH_PACKING):
                packed = self._copied((key, panel), partial(products.packed_right, product, panel))
                return products.with_right(product, packed, panel)
        elif not in_order:
            relaid = self._copied((key, COLUMNS), partial(products.relaid_right, product, (INNER, COLUMNS)))
            return products.with_right(product, relaid)
        return product

    def _packs_for_itself(self, product: Product) -> bool:
        """Each thread copies the whole right operand, so it needs enough rows. For many, packing once is cheaper."""
        right = product.operands[RIGHT]
        # Rows that lie whole pages apart all fall in the same cache sets, so that prefetching them achieves little.
        collides = estimate(right.strides[INNER]) * right.buffer.dtype.itemsize % _PAGE_BYTES == 0
        return (
            product.footprint(right) >= _WORTH_COPYING_BYTES
            and estimate(product.shape[ROWS]) >= _FEWEST_COPYING_ROWS * self._threads
            and self._rows_by_right_operand[right] < (_ROWS_WORTH_PACKING if collides else _TOO_MANY_COPYING_ROWS)
            # The piece takes up to 64 KiB of the stack. On Windows, the C runtime would have to probe so large a frame.
            and not (self._target.is_windows or POOL.has_small_stacks())
        )

    def tileable_axes(self, launch: Launch) -> list[int]:
        axes = _tileable_axes(launch)
        if isinstance(launch, Product) and self._terms[launch.operands[OUT].buffer] < _TERMS_WORTH_ACCUMULATORS:
            axes = [axis for axis in axes if axis != INNER or launch.footprint(launch.operands[OUT]) <= _TINY_BYTES]
        return axes

    def is_worth_a_region(self, launch: Launch, rows: int) -> bool:
        work = max(self._cycles[rows], cycles(launch, self._target))
        return work * self._surroundings.weight >= 2 * CYCLES_PER_THREAD

    def may_join(self, launch: Launch, axis: int, region: Region) -> bool:
        return not isinstance(launch, Pack) and super().may_join(launch, axis, region)

    def first_phase(self, launch: Launch) -> int:
        return 1 if isinstance(launch, Pack) else _FIRST_ROW_PHASE


def find_regions(launches: list[Launch], target: Target, threads: int, surroundings: Surroundings) -> list[Region]:
    """Groups the launches into regions, and gives those in an order in which they can run."""
    launches = [each for launch in launches for each in _one_by_one(launch)]
    return _Finder(launches, target, threads, surroundings).regions()

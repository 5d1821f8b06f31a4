"""The loop IR: a stage as a list of launches over flat buffers.

A launch is an iteration space, and for each operand a stride along each of its axes. It is scalar and
has no schedule: loop order, vectors, tiles, threads and blocks belong to a back end. No launch reads a
buffer that it writes, except to combine into it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stagejit.ir.layout import Layout
from stagejit.ir.primitive import Attrs
from stagejit.ir.scalar import Instruction
from stagejit.ir.sizes import estimate
from stagejit.ir.types import Shape
from stagejit.stages.loops.form import Scan


@dataclass(eq=False)
class Buffer:
    """Scratch, unless it is one of the stage's arguments or a constant."""

    dtype: np.dtype
    size: int
    argument: int | None = None  # its position among the inputs followed by the outputs
    constant: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_scratch(self) -> bool:
        return self.argument is None and self.constant is None


class View(NamedTuple):
    buffer: Buffer
    layout: Layout

    def flipped(self) -> View:
        """The transpose of a matrix, or of each one in a stack."""
        return View(self.buffer, self.layout.transposed((1, 0) if len(self.layout.shape) == 2 else (0, 2, 1)))


class Indirection(NamedTuple):
    """Adds `stride` times the element of operand `source`, which must lie in `range(-rows, rows)`."""

    source: int
    rows: int
    stride: int


class Access(NamedTuple):
    """Strides and the offset count elements."""

    buffer: Buffer
    strides: tuple[int, ...]
    offset: int = 0
    indirect: Indirection | None = None


class Store(NamedTuple):
    """With `combine`, a reduction over the loop's reduced axes or, through an indirection, a scatter."""

    operand: int
    value: int
    combine: str | None = None
    accumulates: bool = False  # into what the buffer holds already
    is_pointwise: bool = False  # each point combines into an element of its own, so nothing is reduced


@dataclass(frozen=True, eq=False)
class Launch:
    shape: Shape
    operands: tuple[Access, ...]
    stores: tuple[Store, ...]
    reduced: tuple[int, ...]

    @property
    def points(self) -> int:
        return math.prod(self.shape)

    @property
    def written(self) -> frozenset[Buffer]:
        return frozenset(self.operands[store.operand].buffer for store in self.stores)

    @property
    def can_fail(self) -> bool:
        """Whether it checks its data, as it does an index."""
        return any(access.indirect for access in self.operands)

    def footprint(self, access: Access) -> int:
        """Roughly, the bytes of one operand that the launch touches."""
        sizes = [size for size, stride in zip(self.shape, access.strides) if stride != 0 or access.indirect]
        return min(estimate(access.buffer.size), estimate(math.prod(sizes))) * access.buffer.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Loop(Launch):
    """A fused kernel. Numbers are `parameters`, so that kernels which differ only in them are one."""

    body: tuple[Instruction, ...]
    parameters: tuple[np.ndarray, ...] = ()
    cost: int = 1  # instructions at each point

    @property
    def can_fail(self) -> bool:
        return super().can_fail or any(instruction.op == "require" for instruction in self.body)


BATCH, ROWS, COLUMNS, INNER = range(4)
OUT, LEFT, RIGHT = range(3)


@dataclass(frozen=True, eq=False)
class Product(Launch):
    """A matrix product, with the axes and the operands named above."""


@dataclass(frozen=True, eq=False)
class Routine(Launch):
    """A library call. Its one axis is the batch, and its operands are the results and then the arguments.

    Each operand is dense from its offset on, with `shape + core` as its shape.
    """

    name: str
    cores: tuple[Shape, ...]
    attrs: Attrs

    @property
    def argument_cores(self) -> tuple[Shape, ...]:
        return self.cores[len(self.stores) :]

    def footprint(self, access: Access) -> int:
        return estimate(self.points * access.strides[0] or access.buffer.size) * access.buffer.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Body:
    """The launches of one iteration. Its arguments are its inputs, and then its outputs."""

    launches: tuple[Launch, ...]
    arguments: tuple[Buffer, ...]


@dataclass(frozen=True, eq=False)
class Repeat(Launch):
    """A scan (`stages/loops/form.py`). Its operands say where the body's arguments lie, and a count comes after those.

    An argument that is a row moves on by its `step` in each iteration. A carry's input is the first value and its
    output is the last one; where the values between them lie is left to the back end. The body adds to its sums.
    """

    body: Body
    steps: tuple[int, ...]
    scan: Scan

    @property
    def inputs(self) -> int:
        return len(self.scan.body.inputs)


def nested_launches(launches: Iterable[Launch]) -> Iterator[Launch]:
    """The launches, and those in the bodies of the loops among them."""
    for launch in launches:
        yield launch
        if isinstance(launch, Repeat):
            yield from nested_launches(launch.body.launches)


def identity(combine: str, dtype: np.dtype) -> np.ndarray:
    """The element that `combine` ignores."""
    if combine in ("add", "mul"):
        return np.array(combine == "mul", dtype)
    lowest = combine == "maximum"
    if dtype.kind in "iu":
        return np.array(np.iinfo(dtype).min if lowest else np.iinfo(dtype).max, dtype)
    return np.array(not lowest if dtype.kind == "b" else -np.inf if lowest else np.inf, dtype)


def copy_loop(shape: Shape, target: Access, source: Access) -> Loop:
    return Loop(shape, (target, source), (Store(0, 0),), (), (Instruction("load", source.buffer.dtype, (), 1),))


def fill_loop(shape: Shape, target: Access, number: np.ndarray) -> Loop:
    return Loop(shape, (target,), (Store(0, 0),), (), (Instruction("parameter", number.dtype),), (number,))


def with_stores(loop: Loop, stores: Sequence[Store]) -> Loop:
    """The loop with only some of its stores, and with only the instructions and the operands that those need."""
    needed = {store.value for store in stores}
    for position in reversed(range(len(loop.body))):
        if position in needed:
            needed.update(loop.body[position].args)
    values = {old: new for new, old in enumerate(sorted(needed))}
    used = {store.operand for store in stores} | {
        int(loop.body[x].immediate) for x in needed if loop.body[x].op == "load"
    }
    used |= {indirect.source for x in used if (indirect := loop.operands[x].indirect)}
    places = {old: new for new, old in enumerate(sorted(used))}

    def instruction(old: Instruction) -> Instruction:
        immediate = places[int(old.immediate)] if old.op == "load" else old.immediate
        return old._replace(args=tuple(values[x] for x in old.args), immediate=immediate)

    def operand(old: Access) -> Access:
        return old._replace(indirect=old.indirect and old.indirect._replace(source=places[old.indirect.source]))

    reduces = any(x.combine and not x.is_pointwise and not loop.operands[x.operand].indirect for x in stores)
    return replace(
        loop,
        operands=tuple(operand(loop.operands[x]) for x in places),
        stores=tuple(x._replace(operand=places[x.operand], value=values[x.value]) for x in stores),
        reduced=loop.reduced if reduces else (),
        body=tuple(instruction(loop.body[x]) for x in values),
    )


def product_as_loop(product: Product) -> Loop:
    dtype = product.operands[OUT].buffer.dtype
    loads = [Instruction("load", dtype, immediate=operand) for operand in (LEFT, RIGHT)]
    store = product.stores[0]._replace(value=2)
    body = (*loads, Instruction("mul", dtype, (0, 1)))
    return Loop(product.shape, product.operands, (store,), product.reduced, body, cost=2)

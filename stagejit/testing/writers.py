"""Writes random programs: small ones of any form, large ones of mostly independent rows, and resizable ones."""

import math
from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

import numpy as np

from stagejit.ir.types import Shape
from stagejit.testing.operations import (
    BEFORE_WHERE,
    BINARY,
    KINKED_BINARY,
    KINKED_UNARY,
    LINEAR_ALGEBRA,
    NUMPY,
    SINGULAR,
    UNARY,
    WINDOWED,
)
from stagejit.testing.program import Backward, GeneratedProgram, Leaf, Step, apply

_STAND_IN_ROWS = 61  # so much larger than the other sizes that a size shows which multiple of the rows it is
_LARGEST_MATRIX = 9  # the smallest matrix size for which the cpu back end calls LAPACK


class _Writer:
    """Writes a program as a series of moves, each a method that appends a few random steps.

    A move may add leaves, which come first in a program, so the values are numbered only at the end.
    """

    sizes: tuple[int, ...] = (1, 2, 2, 3, 3, 4, 5, 6, 9, 17)
    most_elements = 700
    moves: tuple[str, ...] = (
        *["unary", "binary"] * 4,
        *["reduce", "product", "slice"] * 2,
        *["transpose", "reshape", "broadcast", "split", "concatenate", "gather", "assign", "repeat", "products"],
        *["window", "window", "nan_branch", "nan_branch", "algebra"],
    )

    def __init__(self, rng: Random) -> None:
        self.rng = rng
        self.dtypes = rng.choice([["float64"]] * 4 + [["float32"], ["float32"], ["float32", "float64"]])
        self.has_kinks = True
        self.values: list[np.ndarray] = []
        self.made: list[Any] = []  # for each value, its `Leaf` or its `Step`
        self.outside: set[int] = set()

    def chance(self, one_in: int) -> bool:
        return self.rng.randrange(one_in) == one_in - 1

    def shape(self, value: int) -> Shape:
        return self.values[value].shape

    def size(self) -> int:
        return self.rng.choice(self.sizes)

    def step(self, operation: str, /, *operands: int, **options: Any) -> int:
        self.made.append(Step(operation, operands, options))
        self.values.append(np.asarray(apply(self.made[-1], self.values, NUMPY)))
        return len(self.values) - 1

    def leaf(self, shape: Shape, scale: float = 1.0) -> int:
        """A new argument of this shape, which may be a strided view of a leaf."""
        layout = (
            self.rng.choice(["dense"] * 7 + ["transposed", "stepped", "repeated", "computed"]) if shape else "dense"
        )
        stored = {"transposed": shape[::-1], "stepped": (*shape[:-1], 2 * math.prod(shape[-1:]))}.get(layout, shape)
        if layout == "repeated":
            stored = tuple(1 if self.chance(2) else size for size in shape)
        self.made.append(Leaf(stored, self.rng.choice(self.dtypes), not self.values or not self.chance(4), scale))
        self.values.append(np.zeros(stored, self.made[-1].dtype))
        value = len(self.values) - 1
        if layout == "transposed":
            value = self.step("transpose", value, axes=None)
        elif layout == "stepped":
            value = self.step("slice", value, key=(..., slice(None, None, self.rng.choice([2, -2]))))
        elif layout == "repeated":
            value = self.step("broadcast", value, shape=shape)
        elif layout == "computed":
            value = self.step("sin", value)
        self.outside.add(value)
        return value

    def pick(self) -> int:
        back = self.rng.randrange(len(self.values)) if self.chance(3) else 0
        return len(self.values) - 1 - back

    def shaped(self, shape: Shape, scale: float = 1.0) -> int:
        """An earlier value of this shape, or else a new argument."""
        fitting = [index for index, x in enumerate(self.values) if x.shape == shape]
        if not fitting or self.chance(3):
            return self.leaf(shape, scale)
        value = self.rng.choice(fitting)
        if isinstance(self.made[value], Leaf) and self.chance(3):
            value = self.step("alias", value)
            self.outside.add(value)
        return value

    def fits(self, *shapes: Shape) -> bool:
        return all(math.prod(shape) <= self.most_elements for shape in shapes)

    def unary(self, x: int) -> None:
        if len(self.dtypes) > 1 and self.chance(4):
            self.step("cast", x, dtype=self.rng.choice(self.dtypes))
        elif self.chance(8):
            self.step("constant", self.step("ones", x) if self.chance(2) else x, seed=self.rng.randrange(2))
        else:
            self.step(self.rng.choice([*UNARY, *(KINKED_UNARY if self.has_kinks else ())]), x)

    def binary(self, x: int) -> None:
        shape = self.shape(x)
        if self.chance(2):
            shape = tuple(1 if self.chance(3) else size for size in shape)[self.rng.randint(0, len(shape)) :]
        operands = [x, self.shaped(shape)]
        names = ["add", "multiply", *BINARY, *(KINKED_BINARY if self.has_kinks else ())]
        self.step(self.rng.choice(names), *operands[:: self.rng.choice([1, -1])])

    def reduce(self, x: int) -> None:
        shape = self.shape(x)
        axes = tuple(axis for axis in range(len(shape)) if self.chance(2)) or tuple(range(len(shape)))[-1:]
        terms = math.prod(shape[axis] for axis in axes)
        names = ["sum", "sum", "mean"] * (terms > 0) + ["max", "min"] * (self.has_kinks and terms > 0)
        name = self.rng.choice(names + ["prod"] * (terms <= 5))
        result = self.step("reduce", x, name=name, axis=axes, keepdims=self.chance(2))
        if name == "sum" and terms > 4:
            result = self.step("scale", result, factor=1 / terms)
        if self.chance(3) and len(self.shape(result)) == len(shape):
            self.step(self.rng.choice(["subtract", "multiply"]), x, result)

    def factor(self, shape: Shape, inner: int) -> int:
        if len(shape) > 1 and self.chance(3):
            axes = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
            return self.step("transpose", self.shaped(tuple(shape[a] for a in axes), inner**-0.5), axes=axes)
        return self.shaped(shape, inner**-0.5)

    def _product(self, x: int, other: int) -> int | None:
        shape = self.shape(x)
        if not shape or 0 in shape:
            return None
        batch = shape[:-2] if self.chance(2) else ()
        if len(shape) > 1 and self.chance(4):
            if self.fits((*shape[:-2], other, max(shape[-2:]))):
                return self.bounded(self.step("matmul", self.factor((*batch, other, shape[-2]), shape[-2]), x))
        elif self.fits((*shape[:-1], other), (*batch, shape[-1], other)):
            right = shape[-1:] if self.chance(10) else (*batch, shape[-1], other)
            return self.bounded(self.step("matmul", x, self.factor(right, shape[-1])))
        return None

    def bounded(self, product: int) -> int:
        """Scales a long product down, unless one of its factors is a weight that was made small for it."""
        sources = [self.made[x] for x in self.made[product].operands]
        inner = self.shape(self.made[product].operands[0])[-1]
        if inner <= 4 or any(isinstance(x, Leaf) and x.scale <= inner**-0.5 for x in sources):
            return product
        return self.step("scale", product, factor=inner**-0.75)

    def product(self, x: int) -> None:
        self._product(x, self.size())

    def products(self, x: int) -> None:
        """Adds products together, which the compiler accumulates in one buffer."""
        total = self._product(x, self.size())
        if total is None or len(self.shape(total)) != 2:
            return
        rows, columns = self.shape(total)
        for inner in [self.size() for _ in range(self.rng.randint(1, 2))]:
            if self.fits((rows, inner), (inner, columns)):
                term = self.step("matmul", self.factor((rows, inner), 1), self.factor((inner, columns), inner))
                total = self.step("add", total, self.bounded(term))

    def transpose(self, x: int) -> None:
        rank = len(self.shape(x))
        self.step("transpose", x, axes=tuple(self.rng.sample(range(rank), rank)))

    def reshape(self, x: int) -> None:
        shape = self.shape(x) or (1,)
        axis = self.rng.randrange(len(shape))
        if axis + 1 < len(shape) and (len(shape) > 2 or self.chance(2)):
            shape = (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
        elif len(shape) < 4:
            divisor = self.rng.choice([each for each in range(12, 0, -1) if shape[axis] % each == 0])
            pair = (shape[axis] // divisor, divisor)[:: self.rng.choice([1, -1])]
            shape = (*shape[:axis], *pair, *shape[axis + 1 :])
        self.step("reshape", x, shape=shape)

    def broadcast(self, x: int) -> None:
        shape = tuple(self.size() if size == 1 else size for size in self.shape(x))
        shape = (self.size(), *shape) if len(shape) < 3 and self.chance(2) else shape
        if self.fits(shape):
            self.step("broadcast", x, shape=shape)

    def key(self, shape: Shape) -> tuple[Any, ...]:
        def along(size: int) -> Any:
            if size == 0 or self.chance(2):
                return slice(None)
            if self.chance(6):
                return self.rng.randrange(size)
            if self.chance(20):
                return slice(0, 0)
            low = self.rng.randrange((size + 1) // 2)
            high, step = size - self.rng.randrange(size - low), self.rng.choice([1, 1, 1, 2, 3, -1, -2])
            return slice(low, high, step) if step > 0 else slice(high - 1, low - 1 if low else None, step)

        return (*map(along, shape), ...)

    def slice(self, x: int) -> None:
        self.step("slice", x, key=self.key(self.shape(x)))

    def assign(self, x: int) -> None:
        if self.shape(x):
            key = self.key(self.shape(x))
            self.step("assign", x, self.shaped(self.values[x][key].shape), key=key)

    def axis(self, x: int) -> int | None:
        axes = [axis for axis, size in enumerate(self.shape(x)) if size]
        return self.rng.choice(axes[::-1]) if axes else None

    def split(self, x: int) -> None:
        if (axis := self.axis(x)) is None or (size := self.shape(x)[axis]) < 2:
            return
        at = self.rng.randrange(1, size) if self.chance(2) else size // 2
        pieces = [self.step("split", x, at=at, axis=axis, piece=piece) for piece in range(2)]
        pieces[0] = self.step(self.rng.choice(list(UNARY)), pieces[0])
        if 2 * at == size:
            self.step("multiply", *pieces)
        else:
            self.step("concatenate", *pieces[:: self.rng.choice([1, -1])], axis=axis)

    def concatenate(self, x: int) -> None:
        if (axis := self.axis(x)) is None:
            return
        shape = self.shape(x)
        sizes = [self.size() if self.chance(2) else shape[axis] for _ in range(self.rng.randint(1, 2))]
        if self.fits((*shape[:axis], shape[axis] + sum(sizes), *shape[axis + 1 :])):
            parts = [self.shaped((*shape[:axis], size, *shape[axis + 1 :])) for size in sizes]
            parts.insert(self.rng.randint(0, len(parts)), x)
            self.step("concatenate", *parts, axis=axis)

    def gather(self, x: int) -> None:
        if (axis := self.axis(x)) is not None:
            shape, taken = self.shape(x), (self.size(), 2)[: 1 + self.chance(4)]
            if len(shape) < 4 and self.fits((*shape[:axis], *taken, *shape[axis + 1 :])):
                self.step("gather", x, axis=axis, shape=taken, seed=self.rng.randrange(4))

    def repeat(self, x: int) -> None:
        """A common subexpression."""
        if isinstance(step := self.made[x], Step) and step.operation != "alias":
            self.step("multiply", x, self.step(step.operation, *step.operands, **step.options))

    def window(self, x: int) -> None:
        shape = self.shape(x)
        axes = [axis for axis, size in enumerate(shape) if size >= 3]
        if not axes or 0 in shape or len(shape) > 3 or not self.fits((3, *shape)):
            return
        name, axis, width = self.rng.choice(["pool", *WINDOWED]), self.rng.choice(axes), self.rng.choice([2, 3, 3])
        if name == "pool":
            self.step(
                name, x, axes=tuple(axes[-2:]), width=width, name=self.rng.choice(["mean", "max"][: 1 + self.has_kinks])
            )
        elif name == "windows":
            self.step(name, x, axis=axis, width=width)
        elif name == "pad":
            mode = self.rng.choice(["constant", "edge", "reflect", "symmetric", "wrap"])
            self.step(name, x, axis=axis, widths=(width - 1, self.rng.randrange(2)), mode=mode)
        else:
            self.step(name, x, axis=axis)

    def nan_branch(self, x: int) -> None:
        if self.has_kinks and self.shape(x) and 0 not in self.shape(x):
            name, between = self.rng.choice(list(SINGULAR)), self.rng.choice(list(BEFORE_WHERE))
            self.step("nan_branch", x, self.shaped(self.shape(x)), name=name, between=between)

    def algebra(self, x: int) -> None:
        shape = self.shape(x)
        if len(shape) < 2 or 0 in shape or shape[-1] > _LARGEST_MATRIX:
            return
        name = self.rng.choice(list(LINEAR_ALGEBRA))
        # Each further derivative of a determinant takes n times the memory.
        if self.fits((*shape, shape[-1])) and (name != "det" or shape[-1] <= 4):
            self.step(name, x)

    def write(self, first: Shape, moves: int, orders: int) -> GeneratedProgram:
        self.leaf(first)
        for _ in range(moves):
            getattr(self, self.rng.choice(self.moves))(self.pick())
        last = self.step("tanh", len(self.values) - 1) if self.chance(2) else len(self.values) - 1
        outputs = [last, *(self.rng.randrange(len(self.values)) for _ in range(self.rng.randint(0, 3)))]
        used = {x for step in self.made if isinstance(step, Step) for x in step.operands}
        outputs += [x for x in range(last) if x not in used and not self.chance(4)]

        leaves = [index for index, x in enumerate(self.made) if isinstance(x, Leaf)]
        prelude = sorted(self.outside.difference(leaves))
        body = [index for index in range(len(self.made)) if index not in {*leaves, *prelude}]
        number = {old: new for new, old in enumerate([*leaves, *prelude, *body])}

        def steps(indices: list[int]) -> tuple[Step, ...]:
            return tuple(self.made[i]._replace(operands=tuple(map(number.get, self.made[i].operands))) for i in indices)

        wanted = [number[index] for index in leaves if self.made[index].requires_grad]
        backwards, newest = [], len(outputs)
        for _ in range(orders):
            terms = [-1 - index for index in range(newest) if not self.chance(4)] or [-newest]
            terms += [self.rng.randrange(8)] * self.chance(2)
            by = [index for index in wanted if not self.chance(5)] or wanted
            form = self.rng.choice(["curved", "curved", "curved", "linear", "sum"])
            backwards.append(Backward(tuple(terms), form, tuple(by)))
            newest = len(by)
        return GeneratedProgram(
            tuple(self.made[index] for index in leaves),
            steps(prelude),
            steps(body),
            tuple(number[index] for index in outputs),
            tuple(backwards),
            self.rng.randrange(100),
        )


class _RowWriter(_Writer):
    sizes = (1, 2, 3, 4, 5, 7, 9, 20, 25, 33, 64, 300)
    most_elements = 120_000
    moves = (
        *["unary", "binary", "layer"] * 3,
        *["product", "products", "lookup", "reduce", "reshape", "reshape"],
        *["transpose", "slice", "split", "concatenate", "gather", "broadcast", "assign", "gram"],
        *["window", "nan_branch", "algebra"],
    )

    def __init__(self, rng: Random) -> None:
        super().__init__(rng)
        self.has_kinks = self.dtypes == ["float64"]  # among so many float32 values, one would round across a kink
        self.rows = rng.choice([37, 50, 96, 101, 150, 258, 300, 385, 601, 1000, 2310])

    def pick(self) -> int:
        tall = [index for index, x in enumerate(self.values) if x.size >= self.rows]
        return self.rng.choice(tall) if self.chance(4) else tall[-1]

    def layer(self, x: int) -> None:
        if (product := self._product(x, self.size())) is not None:
            self.step("tanh", self.step("add", product, self.shaped(self.shape(product)[-1:])))

    def lookup(self, x: int) -> None:
        """An operation whose derivative is a scatter-add, to which every thread contributes."""
        if shape := self.shape(x):
            rows = shape[0] if self.chance(3) else self.size()
            if 0 not in shape and self.fits((rows, *shape[1:])):
                table = self.shaped((rows, *shape[1:]))
                self.step("multiply", x, self.step("gather", table, axis=0, shape=shape[:1], seed=0))

    def gram(self, x: int) -> None:
        """A product whose inner axis is the rows."""
        shape = self.shape(x)
        if len(shape) == 2 and 0 not in shape and self.fits((shape[1], shape[1])):
            gram = self.step("matmul", self.step("transpose", x, axes=(1, 0)), self.shaped(shape))
            self.bounded(self.step("matmul", x, self.step("scale", gram, factor=1 / shape[0])))


class _ResizableWriter(_Writer):
    """Makes only the moves whose steps mention no size, so that the program runs for any number of rows."""

    sizes = (1, 2, 3, 4)
    most_elements = 12_000
    moves = (
        *["unary", "binary", "reduce", "product"] * 2,
        "transpose",
        "slice",
        "slice",
        "concatenate",
        "window",
        "window",
        "nan_branch",
        "algebra",
    )

    def key(self, shape: Shape) -> tuple[Any, ...]:
        keys = [slice(None), slice(None), slice(None, None, -1), slice(1, None), slice(None, -1), slice(1, -1), 0, -1]
        return (*(self.rng.choice(keys if _times_rows(size) else keys[:3]) for size in shape), ...)


def _times_rows(size: int) -> int:
    return round(size / _STAND_IN_ROWS)


def small_program(rng: Random) -> GeneratedProgram:
    writer = _Writer(rng)
    first = tuple(writer.size() for _ in range(rng.choice([2, 2, 2, 1, 3, 3, 0])))
    return writer.write(first if writer.fits(first) else first[1:], rng.randint(2, 10), orders=3)


def row_program(rng: Random) -> GeneratedProgram:
    writer = _RowWriter(rng)
    first = (writer.rows, *(writer.size() for _ in range(rng.choice([1, 1, 1, 2]))))
    while not writer.fits(first):
        first = first[:-1]
    return writer.write(first, rng.randint(2, 7), orders=rng.choice([1, 2]))


class Resizable(NamedTuple):
    with_rows: Callable[[int], GeneratedProgram]  # only its leaves and prelude depend on the number
    fewest_rows: int  # with one less, some value would be empty, or a window would not fit


def resizable_program(rng: Random) -> Resizable:
    writer = _ResizableWriter(rng)
    first = [_STAND_IN_ROWS, *(writer.size() for _ in range(rng.choice([1, 1, 0, 2])))]
    if writer.chance(3):  # a grid, whose loops run over a product of sizes
        first = [_STAND_IN_ROWS, _STAND_IN_ROWS]
    made = writer.write(tuple(first[:: rng.choice([1, 1, -1])]), rng.randint(2, 8), orders=2)

    def with_rows(rows: int) -> GeneratedProgram:
        def resized(shape: Shape) -> Shape:
            return tuple(size + _times_rows(size) * (rows - _STAND_IN_ROWS) for size in shape)

        leaves = [x._replace(shape=resized(x.shape)) for x in made.leaves]
        prelude = [
            x._replace(options={"shape": resized(x.options["shape"])}) if "shape" in x.options else x
            for x in made.prelude
        ]
        return replace(made, leaves=tuple(leaves), prelude=tuple(prelude))

    sizes = {size for x in writer.values for size in x.shape if _times_rows(size)}
    return Resizable(with_rows, max(_STAND_IN_ROWS - (size - 1) // _times_rows(size) for size in sizes))

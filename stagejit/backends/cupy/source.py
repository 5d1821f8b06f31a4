"""A small typed builder of CUDA C."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import NamedTuple

import numpy as np

THREADS = 256  # in a block of a kernel that runs one loop, at most
WARP = 32
U32 = np.dtype(np.uint32)
VECTOR_BYTES = 16  # the most that a thread loads with one instruction


def c_type(dtype: np.dtype) -> str:
    """The name that the prelude gives to `dtype`."""
    return "bool" if dtype.kind == "b" else f"{dtype.kind}{8 * dtype.itemsize}"


class Expr(NamedTuple):
    """A typed C expression. Its text binds tightly enough to stand beside any binary operator."""

    text: str
    dtype: np.dtype

    def __str__(self) -> str:
        return self.text

    def to(self, dtype: np.dtype) -> "Expr":
        """Converts the value with a C cast."""
        return self if dtype == self.dtype else Expr(f"({c_type(dtype)}){self}", dtype)


def literal(number: float, dtype: np.dtype) -> Expr:
    """A number as a C literal of `dtype`. An integer that is out of range wraps."""
    if dtype.kind == "b":
        return Expr("true" if number else "false", dtype)
    if dtype.kind != "f":
        bits = int(number) % 2 ** (8 * dtype.itemsize)
        return Expr(f"({c_type(dtype)}){bits if bits < 2**31 else f'{bits:#x}ULL'}", dtype)
    with np.errstate(over="ignore"):
        rounded = np.array(number, dtype)
    if np.isfinite(rounded):
        return Expr(f"({c_type(dtype)})({float(rounded).hex()})", dtype)
    return Expr(f"bitcast<{c_type(dtype)}>({literal(int(rounded.view(bits_of(dtype))), bits_of(dtype))})", dtype)


def bits_of(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


class Kernel(NamedTuple):
    """A kernel's source. Its parameters are its operands and then `numbers`, and its name is a digest of the rest."""

    name: str
    source: str
    numbers: tuple[Expr, ...]
    callees: tuple[str, ...] = ()  # the source of each device function that it calls


class KernelBuilder:
    """Builds a kernel or a device function. The numbers that are `known` are built in, and aren't parameters."""

    def __init__(self, known: Mapping[str, object] | None = None) -> None:
        self._known = known or {}
        self._callees: dict[str, None] = {}
        self._operands: list[str] = []
        self._numbers: dict[Expr, None] = {}
        self._lines: list[str] = []
        self._depth = 1
        self._names = count()

    def operand(self, dtype: np.dtype, declarator: str) -> Expr:
        """Declares an operand. `declarator` is what stands between the type and the name, such as "const*"."""
        made = Expr(f"a{len(self._operands)}", dtype)
        self._operands.append(" ".join(filter(None, [c_type(dtype), declarator, made.text])))
        return made

    def number(self, name: str, dtype: np.dtype) -> Expr:
        """A parameter, declared when it is first used."""
        if name in self._known:
            return Expr(f"({c_type(dtype)})({self._known[name]})", dtype)
        self._numbers[Expr(name, dtype)] = None
        return Expr(name, dtype)

    def emit(self, statement: str) -> None:
        self._lines.append("  " * self._depth + statement)

    def let(self, dtype: np.dtype, value: object) -> Expr:
        return self.declare(c_type(dtype), dtype, value)

    def declare(self, declared_type: str, dtype: np.dtype, value: object) -> Expr:
        """A variable that is made of elements of `dtype`, such as a pointer or a vector."""
        made = Expr(f"v{next(self._names)}", dtype)
        self.emit(f"{declared_type} {made} = {value};")
        return made

    def call(self, function: Kernel, arguments: Sequence[object]) -> None:
        self._callees[function.source] = None
        self.emit(f"{function.name}({', '.join(map(str, arguments))});")

    def assign(self, target: Expr, value: Expr) -> None:
        self.emit(f"{target} = {value.to(target.dtype)};")

    def shared(self, dtype: np.dtype) -> Expr:
        """An array with an element for each thread of the block."""
        made = Expr(f"v{next(self._names)}", dtype)
        self.emit(f"__shared__ {c_type(dtype)} {made}[{THREADS}];")
        return made

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.emit(f"{header} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.emit("}")

    @contextmanager
    def loop(self, start: object, stop: Expr, step: object) -> Iterator[Expr]:
        index = Expr(f"v{next(self._names)}", stop.dtype)
        with self.block(f"for ({c_type(index.dtype)} {index} = {start}; {index} < {stop}; {index} += {step})"):
            yield index

    def grid_loop(self, stop: Expr) -> AbstractContextManager[Expr]:
        """A grid-stride loop over the positions below `stop`."""
        return self.loop("blockIdx.x * blockDim.x + threadIdx.x", stop, "gridDim.x * blockDim.x")

    def finish(self, threads: int = THREADS, blocks: int | None = None) -> Kernel:
        """A kernel whose registers leave room for `blocks` blocks of `threads` on one multiprocessor."""
        bounds = f"{threads}, {blocks}" if blocks else threads
        return self._finish(f'extern "C" __global__ void __launch_bounds__({bounds})', "kernel")

    def finish_function(self) -> Kernel:
        """A device function. It is never inlined, so a kernel that calls it a hundred times compiles it once."""
        return self._finish("__device__ __noinline__ void", "step")

    def _finish(self, qualifiers: str, prefix: str) -> Kernel:
        parameters = [*self._operands, *(f"{c_type(x.dtype)} {x}" for x in self._numbers)]
        text = "\n".join([f"({', '.join(parameters)}) {{", *self._lines, "}"])
        name = f"{prefix}_{hashlib.sha256((qualifiers + text).encode()).hexdigest()[:24]}"
        return Kernel(name, f"{qualifiers} {name}{text}", tuple(self._numbers), tuple(self._callees))


def element(array: Expr, index: object) -> Expr:
    return Expr(f"{array}[{index}]", array.dtype)

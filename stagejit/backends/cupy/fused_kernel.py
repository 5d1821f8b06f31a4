"""Kernels that run many launches, each as a call of a device function."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from stagejit.backends.cupy import tiling as tiles
from stagejit.backends.cupy.functions import BYTE, SPILLED, Call, Operand, Passing
from stagejit.backends.cupy.loop_function import loop_call
from stagejit.backends.cupy.product_function import product_call
from stagejit.backends.cupy.source import THREADS, U32, VECTOR_BYTES, WARP, Expr, Kernel, KernelBuilder, literal
from stagejit.backends.cupy.steps import FAILURE, KernelStep
from stagejit.backends.cupy.tiling import Round, Tiling, tile_height
from stagejit.fuse.loop_ir import Access, Buffer, Launch, Loop, Product
from stagejit.fuse.regions import Member
from stagejit.ir.sizes import Size, most, substitute
from stagejit.ir.types import INT64

_MOST_THREADS_OF_A_LOOP = 1 << 16  # where loops run side by side


class Arguments(NamedTuple):
    """What is known of a stage's arguments."""

    # How many of the arguments are inputs. They come first, and their alignment is unknown, since they may be views.
    inputs: int
    by_value: Collection[int | None]


class FusedKernel(NamedTuple):
    title: str  # for a profile
    launches: tuple[Launch, ...]  # those of the stage's launches that this kernel runs
    operands: tuple[Access, ...]
    written: frozenset[Buffer]
    kernel: Kernel
    blocks: int
    threads: int
    numbers: dict[str, Size]
    shared_bytes: int = 0
    capacity: int = 1

    def step(self, sizes: Sequence[int]) -> KernelStep:
        numbers = substitute(self.numbers, sizes)
        if "rows" in numbers:
            numbers["height"] = tile_height(numbers["rows"], self.blocks, self.capacity)
        values = tuple(dtype.type(numbers[name]) for name, dtype in self.kernel.numbers)
        grid, block = (self.blocks, 1), (self.threads, 1)
        return KernelStep(self.operands, self.written, self.kernel, grid, block, values, self.shared_bytes)


def side_by_side(purpose: str, loops: Sequence[Loop], arguments: Arguments) -> FusedKernel:
    """Makes one kernel for loops that are independent of each other. Each loop gets its own threads of the grid."""
    builder, first = _Builder(Tiling([]), arguments), 0
    thread = builder.fn.let(U32, "blockIdx.x * blockDim.x + threadIdx.x")
    for member in [Member(loop, None) for loop in loops]:
        call = builder.call_for(member, _MOST_THREADS_OF_A_LOOP)
        builder.emit_call(member, call, thread, first)
        first += call.threads
    return builder.finish(
        f"{len(loops)} {purpose} side by side", (), builder.fn.finish(), -(-first // THREADS), THREADS
    )


def tile_kernel(tiling: Tiling, launches: Sequence[Launch], arguments: Arguments) -> FusedKernel:
    builder = _Builder(tiling, arguments)
    fn = builder.fn
    builder.emit_round(tiling.setup)
    if tiling.rows == 1:
        for each in tiling.rounds:
            builder.emit_round(each)
    else:
        if isinstance(tiling.rows, Size):
            builder.numbers["rows"] = tiling.rows
            rows, height = fn.number("rows", INT64), fn.number("height", INT64)
        else:
            rows, height = literal(tiling.rows, INT64), literal(tiling.capacity, INT64)
        with fn.loop("blockIdx.x", fn.let(U32, f"({rows} + {height} - 1) / {height}"), "gridDim.x") as tile:
            left = fn.let(INT64, f"{rows} - {tile} * {height}")
            builder.height = fn.let(U32, f"{left} < {height} ? {left} : {height}")
            for each in tiling.rounds:
                builder.first_row = fn.let(INT64, f"anew({tile}) * {height}")
                builder.emit_round(each)
    kernel = fn.finish(tiles.BLOCK_THREADS, tiles.BLOCKS_PER_MULTIPROCESSOR)
    where = "one block" if tiling.rows == 1 else f"tiles of {tiling.capacity} of {tiling.rows} rows"
    return builder.finish(
        f"{len(launches)} launches in {where}", tuple(launches), kernel, tiling.blocks, builder.threads
    )


class _Builder:
    def __init__(self, tiling: Tiling, arguments: Arguments) -> None:
        self.fn, self.tiling, self.arguments = KernelBuilder(), tiling, arguments
        self.parameters: dict[Buffer, Expr] = {}
        self.written: set[Buffer] = set()
        self.numbers: dict[str, Size] = {}
        self.threads = WARP  # the number of threads that the busiest round can use
        self.block = self.first_row = self.height = literal(0, U32)
        self.spill = "nullptr"
        if tiling.spill_bytes:
            spill = self._parameter(Buffer(BYTE, tiling.blocks * tiling.spill_bytes))
            self.spill = self.fn.declare("u8*", BYTE, f"{spill} + (u64)blockIdx.x * {tiling.spill_bytes}").text

    def finish(
        self, title: str, launches: tuple[Launch, ...], kernel: Kernel, blocks: int, threads: int
    ) -> FusedKernel:
        operands = tuple(Access(buffer, ()) for buffer in self.parameters)
        written, tiling = frozenset(self.written & self.parameters.keys()), self.tiling
        return FusedKernel(
            title,
            launches,
            operands,
            written,
            kernel,
            blocks,
            threads,
            self.numbers,
            tiling.shared_bytes,
            tiling.capacity,
        )

    def _parameter(self, buffer: Buffer) -> Expr:
        if buffer not in self.parameters:
            by_value = buffer.argument in self.arguments.by_value
            self.parameters[buffer] = self.fn.operand(buffer.dtype, "" if by_value else "*")
        return self.parameters[buffer]

    def _row_stride(self, member: Member, access: Access) -> int:
        """How many elements an operand's pointer advances for each row that comes before the tile."""
        launch, axis = member
        return 0 if axis is None else access.strides[axis] * most(launch.shape[axis]) // self.tiling.capacity

    def _operand(self, member: Member, access: Access) -> Operand:
        buffer = access.buffer
        alignment = math.gcd(VECTOR_BYTES // buffer.dtype.itemsize, access.offset)
        if buffer in self.tiling.places:
            # A product gets a specialised function for each kind of memory. A loop has too many operands for that.
            is_shared = isinstance(member.launch, Product) and self.tiling.places[buffer] < SPILLED
            return Operand(Passing.SHARED if is_shared else Passing.LOCAL, alignment)
        if buffer.argument in self.arguments.by_value:
            return Operand(Passing.VALUE, 1)
        is_input = buffer.argument is not None and buffer.argument < self.arguments.inputs
        return Operand(Passing.POINTER, 1 if is_input else math.gcd(alignment, self._row_stride(member, access)))

    def _argument(self, member: Member, access: Access) -> object:
        buffer, tiling = access.buffer, self.tiling
        if buffer in tiling.places:
            return tiling.places[buffer] + access.offset * buffer.dtype.itemsize
        if buffer.argument in self.arguments.by_value:
            return self._parameter(buffer)
        terms = [str(self._parameter(buffer))] + [str(access.offset)] * (access.offset != 0)
        if stride := self._row_stride(member, access):
            terms.append(f"{self.first_row} * {stride}")
        if buffer in tiling.per_block:
            terms.append(f"{self.block} * {buffer.size // tiling.blocks}")
        return " + ".join(terms)

    def _number(self, value: object, dtype: np.dtype) -> Expr:
        if not isinstance(value, Size):
            return literal(value, dtype)  # type: ignore[arg-type]
        name = next((name for name, size in self.numbers.items() if size == value), f"size{len(self.numbers)}")
        self.numbers[name] = value
        return self.fn.number(name, INT64)

    def call_for(self, member: Member, most_threads: int) -> Call:
        launch = member.launch
        operands = [self._operand(member, access) for access in launch.operands]
        if isinstance(launch, Product):
            return product_call(launch, operands, most_threads)
        assert isinstance(launch, Loop)
        adds_up_rows = member.axis in launch.reduced
        return loop_call(launch, operands, most_threads, adds_up_rows)

    def emit_call(self, member: Member, call: Call, thread: Expr, first: int) -> None:
        """Emits a call of a device function, which the threads from number `first` on make."""
        launch, own = member.launch, f"{thread} - {first}"
        self.written |= launch.written
        failed = self._parameter(FAILURE) if launch.can_fail else "nullptr"
        operands = [self._argument(member, access) for access in launch.operands]
        numbers = [self._number(value, x.dtype) for value, x in zip(call.numbers, call.function.numbers)]
        with self.fn.block(f"if ({own} < {call.threads})"):
            self.fn.call(call.function, [*operands, own, self.height, self.spill, failed, *numbers])

    def emit_round(self, members: Round) -> None:
        """Emits one round and its barrier.

        The launches, longest first, each get the warps that have least to do so far.
        """
        if not members:
            return
        calls = [(member, self.call_for(member, tiles.BLOCK_THREADS)) for member in members]
        # Each round reads these again, and works out its calls' arguments from them. Otherwise the compiler would
        # compute the arguments of every call once, before the loop over tiles, and run out of registers.
        thread, self.block = self.fn.let(U32, "thread_anew()"), self.fn.let(U32, "block_anew()")
        busy = [0.0] * (tiles.BLOCK_THREADS // WARP)
        for member, call in sorted(calls, key=lambda pair: -pair[1].cycles):
            warps = call.threads // WARP
            start, first = min((max(busy[at : at + warps]), at) for at in range(len(busy) - warps + 1))
            busy[first : first + warps] = [max(x, start) + call.cycles for x in busy[first : first + warps]]
            self.threads = max(self.threads, (first + warps) * WARP)
            self.emit_call(member, call, thread, first * WARP)
        self.fn.emit("__syncthreads();")

"""Runs a library call as a step of the driver: a loop over the batch around the routine's kernel."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from stagejit.backends.cpu import factor_kernels as factors
from stagejit.backends.cpu import fourier_kernels as fourier
from stagejit.backends.cpu import lapack_kernels as lapack
from stagejit.backends.cpu import matrix_function_kernels as functions
from stagejit.backends.cpu import sequence_kernels as sequences
from stagejit.backends.cpu import triangular_kernels as triangular
from stagejit.backends.cpu.assembly import PTR, Function, Reg, Ty, Variable
from stagejit.backends.cpu.calls import Call, Extent
from stagejit.backends.cpu.lapack_library import library
from stagejit.backends.cpu.substitution_kernel import Substitution, in_panels, schedule_substitution
from stagejit.backends.cpu.target import host
from stagejit.fuse.loop_ir import Access, Buffer, Routine
from stagejit.ir.sizes import estimate
from stagejit.ir.types import FLOAT64


class _Kernel(NamedTuple):
    """How a routine is generated, and what it needs.

    `render(fn, *results, *arguments)` writes its code. `operations` and `words` take the size of each argument's last
    axis, or with `takes_rows` of its last two, and give the routine's cost and the size of its workspace.
    """

    render: Callable[..., Reg | None]
    operations: Callable[..., float]
    words: Callable[..., int] | None = None  # if given, the workspace is passed as one more operand
    calls_lapack: bool = True
    takes_rows: bool = False

    def sizes(self, routine: Routine) -> list[int]:
        return [size for core in routine.argument_cores for size in core[-1 - self.takes_rows :]]


_on_rectangles = partial(_Kernel, takes_rows=True)


_KERNELS = {
    "cumsum": _Kernel(partial(sequences.scan, "add"), lambda n: n, None, False),
    "cumprod": _Kernel(partial(sequences.scan, "mul"), lambda n: n, None, False),
    "argsort": _Kernel(sequences.argsort, lambda n: 4 * n * n.bit_length(), lambda n: 4 * n + 1, False),
    "searchsorted": _Kernel(sequences.searchsorted, lambda n, keys: 4 * keys * n.bit_length(), None, False),
    "solve": _Kernel(lapack.solve, lambda n, k: 2 * n * n * (n / 3 + k), lambda n, k: n * (n + k + 1)),
    "det": _Kernel(lapack.det, lambda n: 2 * n**3 / 3, lambda n: n * (n + 1)),
    "slogdet": _Kernel(lapack.slogdet, lambda n: 2 * n**3 / 3, lambda n: n * (n + 1)),
    "cofactor": _Kernel(lapack.cofactor, lambda n: 5 * n**3, lambda n: n * (2 * n + 1)),
    "cholesky": _Kernel(triangular.cholesky, lambda n: n**3 / 3, lambda n: n * n),
    "eigh": _Kernel(partial(lapack.eigh, "L"), lambda n: 4 * n**3, lapack.eigen_words),
    "eigh_upper": _Kernel(partial(lapack.eigh, "U"), lambda n: 4 * n**3, lapack.eigen_words),
    "eigvalsh": _Kernel(lapack.eigvalsh, lambda n: 4 * n**3 / 3, lapack.eigen_words),
    "triangular_solve": _on_rectangles(
        triangular.solve, lambda n, _, r, c: n * r * c, lambda n, _, r, c: n * n + r * c
    ),
    "banded_solve": _on_rectangles(factors.banded_solve, lambda w, n, _, k: 2 * n * w * (w + k), factors.banded_words),
    "lu": _on_rectangles(factors.lu, lambda m, n: m * n * n, lambda m, n: m * n + n),
    "pivot_order": _Kernel(factors.pivot_order, lambda n: 4 * n, None, False),
    "qr": _on_rectangles(factors.qr, lambda m, n: 4 * m * n * n, factors.qr_words),
    "svd": _on_rectangles(factors.svd, lambda m, n: 20 * m * n * min(m, n), factors.svd_words),
    "svdvals": _on_rectangles(factors.svdvals, lambda m, n: 8 * m * n * min(m, n), factors.svd_words),
    "eig": _Kernel(factors.eig, lambda n: 30 * n**3, factors.eig_words),
    "expm": _Kernel(functions.expm, lambda n: 20 * n**3, lambda n: 7 * n * n + n),
    "sqrtm": _Kernel(functions.sqrtm, lambda n: 30 * n**3, lambda n: functions.schur_words(n) + n * n),
    "sylvester": _Kernel(functions.sylvester, lambda m, n, _: 30 * (m**3 + n**3), functions.sylvester_words),
    **{name: _Kernel(fourier.render, fourier.operations, fourier.words, False) for name in fourier.ROUTINES},
}


def is_serial(routine: Routine) -> bool:
    """Whether one thread runs the whole batch, in one workspace.

    That is so for LAPACK, which has its own threads and locks.
    """
    return _KERNELS[routine.name].calls_lapack and not isinstance(routine, Substitution)


def operations(routine: Routine) -> int:
    """Roughly estimates the operations for one item of the batch."""
    if isinstance(routine, Substitution):
        return routine.spec.size**2 * min(routine.spec.width, routine.count)
    kernel = _KERNELS[routine.name]
    return math.ceil(kernel.operations(*map(estimate, kernel.sizes(routine))))


def with_workspace(routine: Routine) -> Routine:
    if substitution := in_panels(routine, host()):
        return substitution
    if (count := _KERNELS[routine.name].words) is None:
        return routine
    sizes = _KERNELS[routine.name].sizes(routine)
    words = count(*sizes, full=routine.attrs["full"]) if "full" in routine.attrs else count(*sizes)
    size, stride = (words, 0) if is_serial(routine) else (routine.points * words, words)
    return replace(routine, operands=(*routine.operands, Access(Buffer(FLOAT64, size), (stride,))))


class RoutineSpec(NamedTuple):
    """The description of a routine's kernel.

    Its extents are the batch size, each operand's stride, and the arguments' sizes.
    """

    name: str
    types: tuple[Ty, ...]
    ranks: tuple[int, ...]
    attrs: tuple[tuple[str, Any], ...]
    lapack_integer: Ty | None  # part of the spec because the generated code depends on it

    def render(self) -> Function:
        fn = Function(PTR, PTR)
        dynamic, count = fn.parameters[0], len(self.types)
        starts = [dynamic.word(at, PTR) for at in range(count)]
        batch, *words = (dynamic.word(count + at) for at in range(1 + count + sum(self.ranks)))
        strides, sizes = words[:count], iter(words[count:])
        shapes = [tuple(next(sizes) for _ in range(rank)) for rank in self.ranks]
        status = Variable(fn.integer(0))
        with fn.loop(0, batch) as item:
            arrays = [x.after(item * by) for x, by in zip(map(sequences.Dense, starts, self.types, shapes), strides)]
            if (failed := _KERNELS[self.name].render(fn, *arrays, **dict(self.attrs))) is not None:
                status.set(failed.select(1, status.get()))
        return fn.finish(status.get())


def schedule_routine(routine: Routine, batch: Extent) -> Call:
    if isinstance(routine, Substitution):
        return schedule_substitution(routine, batch)
    if routine.name in fourier.ROUTINES:  # their kernel takes many rows at a time
        return fourier.schedule(routine, batch)
    shapes = [*[()] * len(routine.stores), *routine.argument_cores, ()][: len(routine.operands)]
    types = tuple(Ty.of(access.buffer.dtype) for access in routine.operands)
    addresses, integer = library() if is_serial(routine) else ((), None)
    spec = RoutineSpec(routine.name, types, tuple(map(len, shapes)), tuple(routine.attrs.items()), integer)
    sizes = [*(access.strides[0] for access in routine.operands), *(size for shape in shapes for size in shape)]
    return Call(spec, (batch, *map(Extent, sizes)), addresses)

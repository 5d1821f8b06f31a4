"""Kernels for one row of a scan, a sort or a search."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from stagejit.backends.cpu.assembly import F64, I64, Function, Reg, Ty, Variable
from stagejit.backends.cpu.instructions import OPERATIONS

_LARGEST = 2**63 - 1


@dataclass(frozen=True)
class Dense:
    """An array in memory, in C order."""

    start: Reg
    ty: Ty
    shape: tuple[Reg, ...] = ()

    def __getitem__(self, index: int | Reg) -> Reg:
        return self.start.offset(index, self.ty.itemsize).load(self.ty)

    def __setitem__(self, index: int | Reg, value: Reg) -> None:
        self.start.offset(index, self.ty.itemsize).store(value.to(self.ty))

    def after(self, count: int | Reg) -> "Dense":
        return replace(self, start=self.start.offset(count, self.ty.itemsize))


@contextmanager
def counting(start: int | Reg, stop: Reg, step: int | Reg = 1) -> Iterator[Reg]:
    """Like `Function.loop`, but the body may run zero times."""
    with stop.fn.when(stop > start), stop.fn.loop(start, stop, step) as index:
        yield index


def scan(combine: str, fn: Function, out: Dense, x: Dense) -> None:
    (length,) = x.shape
    with fn.when(length > 0):
        total = Variable(x[0])
        out[0] = total.get()
        with counting(1, length) as index:
            total.set(OPERATIONS[combine](total.get(), x[index]))
            out[index] = total.get()


def _rank(x: Reg) -> Reg:
    """Maps `x` to an int64 that sorts in NumPy's order: the two zeros are equal, and NaN is last."""
    if x.ty.kind != "f":
        return x.to(I64) ^ (_LARGEST + 1) if x.ty.kind == "u" else x.to(I64)
    bits = x.to(F64).bitcast("i")
    return x.ne(x).select(_LARGEST, (bits < 0).select(-(bits & _LARGEST), bits))


def argsort(fn: Function, out: Dense, x: Dense, work: Dense) -> None:
    """A bottom-up merge sort of (rank, position) pairs, which alternates between the two halves of `work`."""
    (length,) = x.shape
    work = Dense(work.start, I64)
    with counting(0, length) as index:
        work[2 * index], work[2 * index + 1] = _rank(x[index]), index
    half, run = Variable(fn.integer(0)), Variable(fn.integer(1))
    with fn.when(length > 1), fn.repeat() as again:
        source, target, width = work.after(half.get()), work.after(2 * length - half.get()), run.get()
        with fn.loop(0, length, 2 * width) as low:
            _merge(target, source, low, (low + width).min(length), (low + 2 * width).min(length))
        half.set(2 * length - half.get())
        run.set(2 * width)
        again.set(run.get() < length)
    with counting(0, length) as index:
        out[index] = work[half.get() + 2 * index + 1]


def _merge(target: Dense, source: Dense, low: Reg, middle: Reg, high: Reg) -> None:
    """Merges two sorted runs. It has no branch on the data, since the processor could not predict one."""
    left = Variable(low)
    with counting(low, high) as index:
        i = left.get()
        j = middle + index - i
        takes_right = i.eq(middle) | ((j < high) & (source[2 * j.min(high - 1)] < source[2 * i]))
        step = takes_right.to(I64)
        taken = i + (-step & (j - i))
        target[2 * index], target[2 * index + 1] = source[2 * taken], source[2 * taken + 1]
        left.set(i + 1 - step)


def searchsorted(fn: Function, out: Dense, table: Dense, keys: Dense, right: bool) -> None:
    with counting(0, keys.shape[0]) as index:
        key, low, left = _rank(keys[index]), Variable(fn.integer(0)), Variable(table.shape[0])
        with fn.when(left.get() > 0), fn.repeat() as again:  # the answer is between `low` and `low + left`
            half = left.get() >> 1
            found = _rank(table[low.get() + half])
            is_before = found <= key if right else found < key
            low.set(low.get() + (-is_before.to(I64) & (left.get() - half)))
            left.set(half)
            again.set(half > 0)
        out[index] = low.get()

"""Divides one call of a ufunc on large arrays among the threads, which each run NumPy's own loop on their part.

Elementwise results and sums have the bits that NumPy gives. A product is divided in a way that depends only on its
shapes and the number of threads. Whatever has no plan here is an ordinary call of NumPy.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from stagejit.backends.cpu.blas_threads import thread_setting, without_blas_threads
from stagejit.backends.cpu.numpy_loops import OUTER_AXES, Axis, Division, LoopCall, inner_loop
from stagejit.backends.cpu.threads import POOL
from stagejit.ir.types import Shape, broadcast_shapes
from stagejit.memory import empty

Form = tuple[np.dtype, Shape, tuple[int, ...], bool]  # an array's dtype, shape, strides, and whether it is aligned

_PLANS_REMEMBERED = 1024
_BYTES_PER_THREAD = 32 << 10  # of an elementwise result; with fewer, waking a thread costs more than it saves
_MULTIPLICATIONS_PER_THREAD = 1 << 19
_MULTIPLICATIONS_PER_ELEMENT = 4  # that take as long as fetching an element does
_SHORT_PRODUCT = 1 << 17
_LONG_PRODUCT = 1 << 30  # multiplications; BLAS's own threads share their packed operands, which pays from here on
_VECTOR_UNIT = 64  # elements; a part that starts at a multiple of this fills the same vectors as the whole would
_PRODUCT_UNIT = 16
_SHORT_ROW = 8  # NumPy adds fewer terms than this in order, and more of them pairwise
_LONGEST_SUMMED_ROW = 8192  # some releases of NumPy add a longer row in pieces
_TILE_ROWS = 1024
_ELEMENTS_BEFORE_STARTING = 1 << 25

_elements_so_far = 0


def _threads_after(elements: int) -> int:
    """How many threads to use, which is one until the work so far is worth the pool's start-up of 10 to 50 ms."""
    global _elements_so_far
    _elements_so_far += elements
    return POOL.size if _elements_so_far > _ELEMENTS_BEFORE_STARTING else 1


def _forms(*arrays: np.ndarray) -> list[Form]:
    return [(x.dtype, x.shape, x.strides, x.flags.aligned) for x in arrays]


def _loop_for(ufunc: np.ufunc, forms: Sequence[Form]) -> tuple[int, int] | None:
    dtypes, _, _, aligned = zip(*forms)
    return inner_loop(ufunc, dtypes) if all(aligned) else None


def _merged_axes(shape: Shape, forms: Sequence[Form]) -> list[Axis]:
    """The axes of a loop over arrays that broadcast to `shape`, with neighbours merged where the strides allow."""
    axes: list[Axis] = []
    for at, size in enumerate(shape, -len(shape)):
        if size != 1:
            strides = tuple([each[at] if len(own) >= -at and own[at] != 1 else 0 for _, own, each, _ in forms])
            if axes and axes[-1].strides == tuple([size * stride for stride in strides]):
                size *= axes.pop().size
            axes.append(Axis(size, strides))
    return axes


def _loop_call(ufunc: np.ufunc, name: str, threads: int, shape: Shape, *forms: Form) -> LoopCall | None:
    """The result comes last in `forms`. It is broadcast along the axes of a sum."""
    if threads == 1 or not (loop := _loop_for(ufunc, forms)):
        return None
    axes = _merged_axes(shape, forms)
    if not 0 < len(axes) <= OUTER_AXES + 1 or 0 in shape or any(min(axis.strides) < 0 for axis in axes):
        return None
    if len(axes) > 1 and ufunc is np.power:  # where the exponent has no stride, its loop has other special cases
        return None
    axes = [Axis(1, (0,) * len(forms))] * (OUTER_AXES + 1 - len(axes)) + axes
    # A call of the loop for each short row would cost more than its arithmetic, so the loop runs down the columns.
    if is_turned := ufunc.nin == 2 and axes[2].size < _SHORT_ROW < axes[1].size and axes[1].strides[-1] != 0:
        axes[1:] = axes[2], axes[1]
    independent = [at for at, axis in enumerate(axes) if axis.strides[-1] != 0]
    if not independent or (axes[2].strides[-1] == 0 and axes[2].size > _LONGEST_SUMMED_ROW):
        return None
    parts = max(1, min(threads, math.prod(shape) * forms[0][0].itemsize // _BYTES_PER_THREAD))
    divided = next((at for at in independent if axes[at].size >= _SHORT_ROW * parts), independent[-1])
    size, unit = axes[divided].size, _VECTOR_UNIT if divided == OUTER_AXES else 1
    tile = _TILE_ROWS if is_turned and divided == OUTER_AXES else size
    return LoopCall(name, loop, axes, axes[2].strides, Division(divided, max(1, min(parts, size // unit)), unit, tile))


@lru_cache(maxsize=_PLANS_REMEMBERED)
def _elementwise_plan(ufunc: np.ufunc, threads: int, *forms: Form) -> tuple[Shape, np.dtype, LoopCall | None]:
    """The result's shape and dtype, and the call. The last of `forms` is that of the result, if it exists already."""
    if len(forms) == ufunc.nin:
        shape = broadcast_shapes(*[form[1] for form in forms])
        dtype = ufunc.resolve_dtypes((*[form[0] for form in forms], None))[-1]
        strides = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        forms += ((dtype, shape, tuple(strides), True),)
    dtype, shape, _, _ = forms[-1]
    fits = broadcast_shapes(*[form[1] for form in forms]) == shape
    return shape, dtype, _loop_call(ufunc, ufunc.__name__, threads, shape, *forms) if fits else None


def apply_ufunc(ufunc: np.ufunc, operands: Sequence[np.ndarray], out: np.ndarray | None = None) -> np.ndarray:
    """`ufunc(*operands, out=out)`. An `out` is one of the operands, or else shares no memory with them."""
    forms = _forms(*operands) if out is None else _forms(*operands, out)
    shape, dtype, call = _elementwise_plan(ufunc, _threads_after(operands[0].size + operands[-1].size), *forms)
    if out is None:
        out = empty(shape, dtype)
    if call is None:
        ufunc(*operands, out=out)
    elif errors := call.run(*operands, out):
        call.report(errors)
    return out


_sum_plan = lru_cache(maxsize=_PLANS_REMEMBERED)(partial(_loop_call, np.add, "reduce"))


def summed(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """`np.add.reduce(x, axes)`, whose terms are added in the same order."""
    if len(axes) < x.ndim and x.flags.c_contiguous:
        total = np.zeros([1 if axis in axes else size for axis, size in enumerate(x.shape)], x.dtype)
        if call := _sum_plan(_threads_after(x.size), x.shape, *_forms(total, x, total)):
            if errors := call.run(total, x, total):
                call.report(errors)
            return total.squeeze(axes)
    return np.asarray(np.add.reduce(x, axes, x.dtype))


@lru_cache(maxsize=_PLANS_REMEMBERED)
def _product_plan(threads: int, *forms: Form) -> tuple[LoopCall, int] | None:
    """The call, and how many partial sums it leaves in place of the result."""
    if threads == 1 or not thread_setting() or not (loop := _loop_for(np.matmul, forms)):
        return None
    (dtype, (*stack, rows, inner), *_), (_, (*_, columns), *_), _ = forms
    x, y, out = ((0, *strides)[-3:] for _, _, strides, _ in forms)
    if any(min(strides[1:]) != dtype.itemsize for strides in (x, y)):  # BLAS needs one axis with no gaps
        return None
    count = math.prod(stack)
    multiplications = count * rows * inner * columns
    work = multiplications + _MULTIPLICATIONS_PER_ELEMENT * count * (rows * inner + inner * columns + rows * columns)
    if not _SHORT_PRODUCT <= multiplications < count * _LONG_PRODUCT:
        return None
    parts = max(1, min(threads, work // _MULTIPLICATIONS_PER_THREAD))
    axes = [
        *[Axis(1, (0, 0, 0))] * OUTER_AXES,
        Axis(count, (x[0], y[0], out[0])),
        Axis(rows, (x[1], 0, out[1])),
        Axis(inner, (x[2], y[1], 0)),
        Axis(columns, (0, y[2], out[2])),
    ]
    by_matrices, by_rows, by_terms, by_columns = range(OUTER_AXES, len(axes))
    if count % parts == 0 or count > 4 * parts:
        divided = by_matrices
    elif inner > 4 * max(rows, columns):  # as in the gradient of a weight, over a large batch
        divided = by_terms
    else:
        divided = by_rows if rows >= columns else by_columns
    size, unit = axes[divided].size, 1 if divided == by_matrices else _PRODUCT_UNIT
    parts = max(1, min(parts, size // unit))
    has_partial_sums = divided == by_terms and parts > 1
    result_stride = count * rows * columns * dtype.itemsize if has_partial_sums else 0
    steps = [x[0], y[0], out[0], *x[1:], *y[1:], *out[1:]]
    call = LoopCall("matmul", loop, axes, steps, Division(divided, parts, unit, size, result_stride))
    return call, parts if has_partial_sums else 0


def multiply_matrices(x: np.ndarray, y: np.ndarray, out: np.ndarray) -> None:
    """`np.matmul(x, y, out=out)`, for two matrices or two stacks of equally many, where `out` is new."""
    # NumPy makes the product of a matrix and its own transpose exactly symmetric.
    is_gram = x.shape[-2] == y.shape[-1] and np.may_share_memory(x, y)
    if is_gram or not (plan := _product_plan(POOL.size, *_forms(x, y, out))):
        np.matmul(x, y, out=out)
        return
    call, partial_sums = plan
    target = empty((partial_sums, *out.shape), out.dtype) if partial_sums else out
    if errors := without_blas_threads(call.run, x, y, target):
        call.report(errors)
    if partial_sums:
        np.add.reduce(target, out=out)


class Threaded(np.ndarray):
    """A view to pass as `out` to code that calls ufuncs. Those that write to it then use the threads."""

    def __array_ufunc__(self, ufunc: np.ufunc, _method: str, *inputs: Any, **_kwargs: Any) -> Any:
        out = np.asarray(self)
        operands = [np.asarray(x, out.dtype) for x in inputs]
        if ufunc is np.matmul:
            multiply_matrices(operands[0], operands[1], out)
        else:
            apply_ufunc(ufunc, operands, out)
        return self

"""Divides one call of a ufunc on large arrays among the threads, which each run NumPy's own loop on their part.

Elementwise results and sums have the bits that NumPy gives. A product is divided in a way that depends only on its
shapes and the number of threads. Whatever has no plan here is an ordinary call of NumPy.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from stagejit.backends.cpu.blas_threads import thread_setting, without_blas_threads
from stagejit.backends.cpu.numpy_loops import OUTER_AXES, Axis, Division, LoopCall, inner_loop
from stagejit.backends.cpu.threads import POOL
from stagejit.ir.types import Shape
from stagejit.memory import empty

Form = tuple[np.dtype, Shape, tuple[int, ...]]  # an array's dtype, shape and strides

_PLANS_REMEMBERED = 1024
_BYTES_PER_THREAD = 32 << 10  # of an elementwise result; with fewer, waking a thread costs more than it saves
_MULTIPLICATIONS_PER_THREAD = 1 << 17
_MULTIPLICATIONS_PER_ELEMENT = 4  # that take as long as fetching an element does
_LONG_PRODUCT = 1 << 30  # multiplications; BLAS's own threads share their packed operands, which pays from here on
_VECTOR_UNIT = 64  # elements; a part that starts at a multiple of this fills the same vectors as the whole would
_PRODUCT_UNIT = 16
_SHORT_ROW = 8  # NumPy adds fewer terms than this in order, and more of them pairwise
_LONGEST_SUMMED_ROW = 8192  # some releases of NumPy add a longer row in pieces
_TILE_ROWS = 1024
_ELEMENTS_BEFORE_STARTING = 1 << 24

_elements_so_far = 0


def _pays(elements: int) -> bool:
    """Whether the program has done enough work on large arrays to be worth the pool's start-up, of 10 to 50 ms."""
    global _elements_so_far
    _elements_so_far += elements
    return _elements_so_far > _ELEMENTS_BEFORE_STARTING


def _forms(arrays: Sequence[np.ndarray]) -> list[Form | None]:
    return [(x.dtype, x.shape, x.strides) if x.flags.aligned else None for x in arrays]


def _merged_axes(shape: Shape, forms: Sequence[Form]) -> list[Axis]:
    """The axes of a loop over arrays that broadcast to `shape`, with neighbours merged where the strides allow."""
    axes: list[Axis] = []
    for at, size in enumerate(shape, -len(shape)):
        if size != 1:
            strides = tuple([each[at] if len(own) >= -at and own[at] != 1 else 0 for _, own, each in forms])
            if axes and axes[-1].strides == tuple([size * stride for stride in strides]):
                size *= axes.pop().size
            axes.append(Axis(size, strides))
    return axes


@lru_cache(maxsize=_PLANS_REMEMBERED)
def _elementwise_plan(ufunc: np.ufunc, name: str, threads: int, *forms: Form) -> LoopCall | None:
    """The result comes last in `forms`. It is broadcast along the axes of a sum."""
    if not all(forms) or not (loop := inner_loop(ufunc, tuple([form[0] for form in forms]))):
        return None
    shape = np.broadcast_shapes(*[form[1] for form in forms])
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


def apply_ufunc(ufunc: np.ufunc, operands: Sequence[np.ndarray], out: np.ndarray) -> None:
    """`ufunc(*operands, out=out)`, where `out` is C-contiguous, and is either new or one of the operands."""
    if POOL.size > 1 and _pays(out.size):
        if plan := _elementwise_plan(ufunc, ufunc.__name__, POOL.size, *_forms((*operands, out))):
            if errors := plan.run(*operands, out):
                plan.report(errors)
            return
    ufunc(*operands, out=out)


def summed(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """`np.add.reduce(x, axes)`, whose terms are added in the same order."""
    if POOL.size > 1 and len(axes) < x.ndim and x.flags.c_contiguous and _pays(x.size):
        total = np.zeros([1 if axis in axes else size for axis, size in enumerate(x.shape)], x.dtype)
        if plan := _elementwise_plan(np.add, "reduce", POOL.size, *_forms((total, x, total))):
            if errors := plan.run(total, x, total):
                plan.report(errors)
            return total.squeeze(axes)
    return np.asarray(np.add.reduce(x, axes, x.dtype))


@lru_cache(maxsize=_PLANS_REMEMBERED)
def _product_plan(threads: int, *forms: Form) -> tuple[LoopCall, int] | None:
    """The call, and how many partial sums it leaves in place of the result."""
    if not all(forms) or not thread_setting() or not (loop := inner_loop(np.matmul, tuple([x[0] for x in forms]))):
        return None
    (dtype, (*stack, rows, inner), _), (_, (*_, columns), _), _ = forms
    x, y, out = ((0, *strides)[-3:] for _, _, strides in forms)
    if any(min(strides[1:]) != dtype.itemsize for strides in (x, y)):  # BLAS needs one axis with no gaps
        return None
    count = math.prod(stack)
    multiplications = count * rows * inner * columns
    work = multiplications + _MULTIPLICATIONS_PER_ELEMENT * count * (rows * inner + inner * columns + rows * columns)
    if (parts := min(threads, work // _MULTIPLICATIONS_PER_THREAD)) < 2 or not 0 < multiplications < count * _LONG_PRODUCT:
        return None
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
    if (parts := min(parts, size // unit)) < 2:
        return None
    result_stride = count * rows * columns * dtype.itemsize if divided == by_terms else 0
    steps = [x[0], y[0], out[0], *x[1:], *y[1:], *out[1:]]
    call = LoopCall("matmul", loop, axes, steps, Division(divided, parts, unit, size, result_stride))
    return call, parts if divided == by_terms else 0


def multiply_matrices(x: np.ndarray, y: np.ndarray, out: np.ndarray) -> None:
    """`np.matmul(x, y, out=out)`, for two matrices or two stacks of equally many, where `out` is new."""
    # NumPy makes the product of a matrix and its own transpose exactly symmetric.
    is_gram = x.shape[-2] == y.shape[-1] and np.may_share_memory(x, y)
    if POOL.size == 1 or is_gram or not (plan := _product_plan(POOL.size, *_forms((x, y, out)))):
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

"""Divides one call of a ufunc on large arrays among the threads, which each run NumPy's own loop on their part.

Elementwise results and sums have the bits that NumPy gives. A product is divided in a way that depends only on its
shapes and the number of threads. Whatever has no plan here is an ordinary call of NumPy.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from stagejit.backends.cpu.blas_threads import MOST_CALLERS, thread_setting, without_blas_threads
from stagejit.backends.cpu.numpy_loops import OUTER_AXES, Axis, Division, LoopCall, inner_loop
from stagejit.backends.cpu.threads import POOL
from stagejit.ir.types import Shape, Type, broadcast_shapes
from stagejit.memory import empty
from stagejit.ops.contraction import matmul
from stagejit.ops.elementwise import same_type

Form = tuple[np.dtype, Shape, tuple[int, ...], bool]  # an array's dtype, shape, strides, and whether it is aligned

_PLANS_REMEMBERED = 1024
_BYTES_PER_THREAD = 48 << 10  # of an elementwise result; with fewer, waking a thread costs more than it saves
_MULTIPLICATIONS_PER_THREAD = 1 << 19
_MULTIPLICATIONS_PER_ELEMENT = 4  # that take as long as fetching an element does
_LONG_PRODUCT = 1 << 30  # multiplications; BLAS's own threads share their packed operands, which pays from here on
_VECTOR_UNIT = 64  # elements; a part that starts at a multiple of this fills the same vectors as the whole would
_PRODUCT_UNIT = 16
_SHORT_ROW = 8  # NumPy adds fewer terms than this in order, and more of them pairwise
_LONGEST_SUMMED_ROW = 8192  # some releases of NumPy add a longer row in pieces
_ADDS_IN_ONE_PIECE = np.lib.NumpyVersion(np.__version__) >= "2.3.0"
_TILE_ROWS = 1024
# NumPy does this much of the work before it is worth starting the pool, which takes 10 to 50 ms, or planning a call.
_ELEMENTS_BEFORE_STARTING, _ELEMENTS_BEFORE_PLANNING = 1 << 24, 1 << 19

_elements_so_far = 0
_form_of: Callable[[np.ndarray], Form] = attrgetter("dtype", "shape", "strides", "flags.aligned")


def _new_form(dtype: np.dtype, shape: Shape) -> Form:
    return dtype, shape, tuple([dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]), True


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
    # That keeps the order of a sum only if no outer axis is summed.
    has_outer_sum = any(axis.size > 1 and axis.strides[-1] == 0 for axis in axes[:OUTER_AXES])
    if is_turned := ufunc.nin == 2 and axes[2].size < _SHORT_ROW < axes[1].size and not has_outer_sum:
        axes[1:] = axes[2], axes[1]
    independent = [at for at, axis in enumerate(axes) if axis.strides[-1] != 0]
    if not independent or (axes[2].strides[-1] == 0 and axes[2].size > _LONGEST_SUMMED_ROW):
        return None
    parts = max(1, min(threads, math.prod(shape) * forms[0][0].itemsize // _BYTES_PER_THREAD))
    if parts == 1 and axes[1].size == 1:  # it is one call of the loop either way
        return None
    divided = next((at for at in independent if axes[at].size >= _SHORT_ROW * parts), independent[-1])
    size, unit = axes[divided].size, _VECTOR_UNIT if divided == OUTER_AXES else 1
    tile = _TILE_ROWS if is_turned and divided == OUTER_AXES else size
    return LoopCall(name, loop, axes, axes[2].strides, Division(divided, max(1, min(parts, size // unit)), unit, tile))


class _Plan:
    """A call that is worked out only once it pays, so that shapes which don't repeat cost little.

    Its result is the same either way.
    """

    def __init__(self, shape: Shape, dtype: np.dtype, make_call: Callable[[], LoopCall | None]) -> None:
        self.shape, self.dtype, self._make_call = shape, dtype, make_call
        self._elements = 0
        self._is_made = False
        self.call: LoopCall | None = None

    def call_if_due(self) -> LoopCall | None:
        global _elements_so_far
        if not self._is_made:
            self._elements += (elements := math.prod(self.shape))
            _elements_so_far += elements
            if self._elements > _ELEMENTS_BEFORE_PLANNING and _elements_so_far > _ELEMENTS_BEFORE_STARTING:
                self.call, self._is_made = self._make_call(), True
        return self.call


@lru_cache(maxsize=_PLANS_REMEMBERED)
def _elementwise_plan(ufunc: np.ufunc, infer: Callable[..., Type], threads: int, *forms: Form) -> _Plan:
    """The last of `forms` is that of the result, if it exists already."""
    is_new = len(forms) == ufunc.nin
    dtype, shape = infer(*[Type(*form[:2]) for form in forms]) if is_new else forms[-1][:2]

    def make_call() -> LoopCall | None:
        if broadcast_shapes(*[form[1] for form in forms]) != shape:
            return None
        return _loop_call(ufunc, ufunc.__name__, threads, shape, *forms, *[_new_form(dtype, shape)] * is_new)

    return _Plan(shape, dtype, make_call)


def apply_ufunc(
    ufunc: np.ufunc,
    operands: Sequence[np.ndarray],
    out: np.ndarray | None = None,
    infer: Callable[..., Type] = same_type,
) -> np.ndarray:
    """`ufunc(*operands, out=out)`. An `out` is one of the operands, or else shares no memory with them.

    Without one, `infer` gives the result's type.
    """
    forms = map(_form_of, operands if out is None else (*operands, out))
    plan = _elementwise_plan(ufunc, infer, POOL.size, *forms)
    if out is None:
        out = empty(plan.shape, plan.dtype)
    if (call := plan.call or plan.call_if_due()) is None:
        ufunc(*operands, out=out)
    elif errors := call.run(*operands, out):
        call.report(errors)
    return out


@lru_cache(maxsize=_PLANS_REMEMBERED)
def _sum_plan(threads: int, form: Form, axes: tuple[int, ...]) -> _Plan:
    dtype, shape, _, _ = form

    def make_call() -> LoopCall | None:
        total = _new_form(dtype, _kept(shape, axes))
        return _loop_call(np.add, "reduce", threads, shape, total, form, total)

    return _Plan(shape, dtype, make_call)


def _kept(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])


@lru_cache(maxsize=_PLANS_REMEMBERED)
def _total_plan(parts: int, dtype: np.dtype, size: int) -> _Plan:
    def make_call() -> LoopCall | None:
        axes = [*[Axis(1, (0, 0, 0))] * OUTER_AXES, Axis(size, (0, dtype.itemsize, 0))]
        division = Division(OUTER_AXES, parts, _SHORT_ROW, size, (dtype.itemsize, 0, dtype.itemsize))
        loop = inner_loop(np.add, (dtype,) * 3)
        return loop and LoopCall("reduce", loop, axes, axes[-1].strides, division)

    return _Plan((size,), dtype, make_call)


def _total(x: np.ndarray) -> np.ndarray | None:
    """The sum of all elements, or None if it is left to NumPy.

    NumPy adds the sums of two halves, and so on down, so a number of threads that is a power of two can take those.
    """
    threads = max(1, min(POOL.size, x.nbytes // _BYTES_PER_THREAD))
    parts = 1 << (threads.bit_length() - 1)
    # The pool makes its first cut where NumPy does. Its further cuts agree with NumPy's only if all parts are equal.
    while parts > 2 and x.size % (_SHORT_ROW * parts):
        parts //= 2
    if parts == 1 or not (_ADDS_IN_ONE_PIECE and x.flags.aligned):
        return None
    if not (call := _total_plan(parts, x.dtype, x.size).call_if_due()):
        return None
    sums = np.zeros(parts, x.dtype)
    if call.run(sums, x, sums):  # a warning from here could come again below, whereas NumPy gives each only once
        return None
    while len(sums) > 1:
        sums = np.add.reduce(sums.reshape(-1, 2), 1)
    return sums.reshape(())


def summed(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """`np.add.reduce(x, axes)`, whose terms are added in the same order."""
    if len(axes) == x.ndim and x.flags.c_contiguous and (total := _total(x)) is not None:
        return total
    if len(axes) < x.ndim and x.flags.c_contiguous and (call := _sum_plan(POOL.size, _form_of(x), axes).call_if_due()):
        total = np.zeros(_kept(x.shape, axes), x.dtype)
        if errors := call.run(total, x, total):
            call.report(errors)
        return total.squeeze(axes)
    return np.asarray(np.add.reduce(x, axes, x.dtype))


class _ProductPlan(NamedTuple):
    shape: Shape  # of the result
    call: LoopCall | None = None  # None if one thread does it all
    partial_sums: int = 0  # how many the call leaves in place of the result


@lru_cache(maxsize=_PLANS_REMEMBERED)
def _product_plan(threads: int, first: Form, second: Form) -> _ProductPlan | None:
    dtype, shape = matmul.infer(Type(*first[:2]), Type(*second[:2]))
    count, (rows, columns), inner = math.prod(shape[:-2]), shape[-2:], first[1][-1]
    if not thread_setting() or dtype.kind != "f" or inner < 2 or 0 in shape:
        return None
    if min(first[2][-2:]) != dtype.itemsize or min(second[2][-2:]) != dtype.itemsize:  # BLAS needs an axis with no gaps
        return None
    if threads > 1 and rows * inner * columns >= _LONG_PRODUCT:
        return None
    work = rows * inner * columns + _MULTIPLICATIONS_PER_ELEMENT * (rows * inner + inner * columns + rows * columns)
    if (parts := min(threads, MOST_CALLERS, count * work // _MULTIPLICATIONS_PER_THREAD)) < 2:
        return _ProductPlan(shape)
    forms = first, second, _new_form(dtype, shape)
    if not (loop := _loop_for(np.matmul, forms)):
        return None
    x, y, out = [(0, *strides)[-3:] for _, _, strides, _ in forms]
    axes = [
        *[Axis(1, (0, 0, 0))] * OUTER_AXES,
        Axis(count, (x[0], y[0], out[0])),
        Axis(rows, (x[1], 0, out[1])),
        Axis(inner, (x[2], y[1], 0)),
        Axis(columns, (0, y[2], out[2])),
    ]
    by_matrices, by_rows, by_terms, by_columns = range(OUTER_AXES, len(axes))
    # Each part of the terms leaves a whole result, and one thread adds those up. So a part must have many terms.
    longer_side = max(rows, columns)
    parts_by_terms = min(parts, inner // (2 * longer_side))
    if count % parts == 0 or count > 4 * parts:
        divided = by_matrices
    elif parts_by_terms >= max(2, min(parts, longer_side // _PRODUCT_UNIT)):  # as in the gradient of a weight
        divided, parts = by_terms, parts_by_terms
    else:
        divided = by_rows if rows >= columns else by_columns
    size, unit = axes[divided].size, 1 if divided == by_matrices else _PRODUCT_UNIT
    if (parts := min(parts, size // unit)) < 2:
        return _ProductPlan(shape)
    division = Division(divided, parts, unit, size, (0, 0, Type(dtype, shape).nbytes if divided == by_terms else 0))
    call = LoopCall("matmul", loop, axes, [x[0], y[0], out[0], *x[1:], *y[1:], *out[1:]], division)
    return _ProductPlan(shape, call, parts if divided == by_terms else 0)


def multiply_matrices(x: np.ndarray, y: np.ndarray, out: np.ndarray | None = None) -> np.ndarray | None:
    """The result of `matmul`, or None if there is no plan for these operands. An `out` must be a new array."""
    if (plan := _product_plan(POOL.size, _form_of(x), _form_of(y))) is None:
        return None
    shape, call, partial_sums = plan
    if out is None:
        out = empty(shape, x.dtype)
    if call is None:
        return without_blas_threads(np.matmul, x, y, out)
    if shape[-1] == shape[-2] and not partial_sums and np.may_share_memory(x, y):
        return None  # NumPy makes the product of a matrix and its own transpose exactly symmetric
    target = empty((partial_sums, *shape), x.dtype) if partial_sums else out
    if errors := without_blas_threads(call.run, x, y, target):
        call.report(errors)
    return np.add.reduce(target, out=out) if partial_sums else out


class Threaded(np.ndarray):
    """A new array, to pass as `out` to a primitive's evaluation. The ufuncs that write to it then use the threads."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        assert method == "__call__" and len(kwargs) == 1 and kwargs["out"][0] is self, "only plain calls are divided"
        out = np.asarray(self)
        operands = [np.asarray(x, out.dtype) for x in inputs]
        if ufunc is not np.matmul:
            apply_ufunc(ufunc, operands, out)
        elif multiply_matrices(operands[0], operands[1], out) is None:
            np.matmul(operands[0], operands[1], out=out)
        return self

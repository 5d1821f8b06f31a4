"""The derivative transforms: `grad`, `vjp`, `jvp`, `jacobian` and those built on them.

`jvp` and `jacfwd` make forward passes, and the others make backward passes.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from stagejit.eager.complex_tensor import is_complex
from stagejit.eager.context import GRAD_ENABLED
from stagejit.eager.dynamic import current
from stagejit.eager.handle import read
from stagejit.eager.placement import constant_like, placed_like
from stagejit.eager.tape import Var, owned, record
from stagejit.eager.tensor import Tensor, converted, wrap
from stagejit.errors import GradientError
from stagejit.func.batched import check_chunk_size, vmap
from stagejit.func.conventions import as_var, delivered, is_numeric, transform_of
from stagejit.func.linearised import Linearised
from stagejit.ops.batching import axis_moved
from stagejit.ops.shaping import reshaped

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]


def _by_argnums(func: Function, argnums: Argnums, has_aux: bool, args: Any, kwargs: Any) -> Linearised:
    """Runs `func`, to be differentiated by one argument if `argnums` is an integer, or else by a tuple of them."""
    is_one = not isinstance(argnums, tuple | list)
    numbers: Any = [argnums] if is_one else argnums
    if not numbers or not all(isinstance(x, int | np.integer) and not isinstance(x, bool) for x in numbers):
        raise TypeError(f"argnums must be an integer or a tuple of integers, not {argnums!r}")
    if not all(-len(args) <= x < len(args) for x in numbers):
        raise ValueError(f"argnums is {argnums}, but the call has {len(args)} positional argument(s)")
    places = [x % len(args) for x in numbers]
    if len(set(places)) < len(places):
        raise ValueError(f"argnums names an argument twice: {argnums}")

    def call(chosen: Any) -> Any:
        return func(*(dict(enumerate(args)) | dict(zip(places, [chosen] if is_one else chosen))).values(), **kwargs)

    name = f"args[{argnums}]" if is_one else "the chosen arguments"
    return Linearised(call, _chosen(args, argnums), has_aux, name, given=(args, kwargs))


def _chosen(args: Any, argnums: Argnums) -> Any:
    return tuple(args[at] for at in argnums) if isinstance(argnums, tuple | list) else args[argnums]


def _check_scalar(value: Any, transform: str, remedy: str) -> None:
    if is_complex(value):
        raise GradientError(f"{transform} needs a function with a real result; take its .real or its abs, or use vjp")
    if not isinstance(value, Tensor) or value.ndim:
        what = f"shape {current(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise GradientError(f"{transform} needs a function that returns one scalar, not {what}; {remedy}")


def _scalar_and_gradient(run: Linearised) -> tuple[Any, Any]:
    _check_scalar(value := run.value(), "grad", "sum it, use jacobian, or pass has_aux=True")
    return value, run.inputs.tensors(run.gradients([constant_like(1, run.outputs.vars[0])], False))


def _value_and_grad(*arguments: Any) -> tuple[Any, Any, Any]:
    """cloudpickle stores the bytecode of a transformed function, and that of release 0.1.0 calls this by name."""
    value, found = _scalar_and_gradient(run := _by_argnums(*arguments))
    return value, run.aux, found


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The gradient of a scalar function by the arguments at `argnums`, nested as they are.

    With `has_aux`, `func` returns `(value, aux)` and the new function `(gradient, aux)`.
    """

    def gradient(*args: Any, **kwargs: Any) -> Any:
        _, found = _scalar_and_gradient(run := _by_argnums(func, argnums, has_aux, args, kwargs))
        return (found, run.aux) if has_aux else found, _chosen(args, argnums), run.closed

    return transform_of(func, "grad", gradient)


def value_and_grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but gives `(value, gradient)`, or with `has_aux`, `((value, aux), gradient)`."""

    def both(*args: Any, **kwargs: Any) -> Any:
        value, found = _scalar_and_gradient(run := _by_argnums(func, argnums, has_aux, args, kwargs))
        return ((value, run.aux) if has_aux else value, found), _chosen(args, argnums), run.closed

    return transform_of(func, "value_and_grad", both)


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Gives `func(*primals)` and a function from its cotangents to a tuple of the primals', and then any `aux`."""
    run = Linearised(lambda given: func(*given), primals, has_aux)

    def vjp_fn(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        records = GRAD_ENABLED.get() if create_graph is None else create_graph
        found = run.pull_back(run.outputs.matched(cotangents, "cotangents"), retain_graph, records)
        given = primals, cotangents
        return delivered(run.inputs.tensors(run.inputs.completed(found)), given, given)

    value, aux = delivered((run.value(), run.aux), primals, primals, run.closed)
    return (value, vjp_fn, aux) if has_aux else (value, vjp_fn)


def jvp(func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False) -> tuple[Any, ...]:
    """Gives `func(*primals)`, its derivative along `tangents`, and then any `aux`.

    With `strict`, a result that doesn't depend on the primals raises, and doesn't give zeros.
    """
    if not isinstance(primals, tuple | list):
        raise TypeError("the primals of jvp must be a tuple of arguments, as in jvp(f, (x,), (v,))")
    run = Linearised(lambda given: func(*given), tuple(primals), has_aux)
    found = run.push_forward(run.inputs.matched(tangents, "tangents"))
    if strict and None in found:
        raise GradientError("a result doesn't depend on the primals; with strict=False, its tangent is zero")
    result = run.value(), run.outputs.tensors(run.outputs.completed(found)), run.aux
    return delivered(result if has_aux else result[:2], (primals, tangents), (primals, tangents), run.closed)


def _for_each_element(
    fn: Callable[[Var], list[Tensor]], var: Var, chunk_size: int | None = None, elements: slice | None = None
) -> list[Var]:
    """The results of `fn` for each array that is like `var`, with a one at a single element, stacked on a new axis.

    The one-hot arrays are made inside `vmap`, chunk by chunk, since together they have `var.size ** 2` elements.
    """
    if (count := math.prod(var.shape)) == 1:
        return [reshaped(record, read(x), (1, *read(x).shape)) for x in fn(constant_like(1, var))]
    numbers = np.arange(operator.index(count)).reshape(tuple(map(operator.index, var.shape)))
    places = wrap(placed_like(owned(numbers), var))
    by_place = vmap(lambda at: fn(converted(read(at == places), var.dtype)), chunk_size=chunk_size)
    return list(map(read, by_place(places.ravel() if elements is None else places.ravel()[elements])))


def _only(items: Sequence[Var], position: int, given: Var) -> list[Var | None]:
    """`given` in the place of one of the `items`. The others get None, rather than zeros."""
    return [given if at == position else None for at in range(len(items))]


def _rows(run: Linearised, position: int, cotangent: Var) -> list[Tensor]:
    return list(map(wrap, run.gradients(_only(run.outputs.vars, position, cotangent))))


def _blocks(run: Linearised, position: int, chunk_size: int | None) -> list[Var]:
    """The Jacobian of one output by each input, row by row."""
    output = run.outputs.vars[position]
    rows = _for_each_element(partial(_rows, run, position), output, chunk_size)
    return [reshaped(record, x, output.shape + own.shape) for x, own in zip(rows, run.inputs.vars)]


def _forward_blocks(run: Linearised, position: int, chunk_size: int | None) -> list[Var]:
    """The Jacobian of each output by one input, column by column."""
    own = run.inputs.vars[position]

    def column(tangent: Var) -> list[Tensor]:
        return list(map(wrap, run.outputs.completed(run.push_forward(_only(run.inputs.vars, position, tangent)))))

    return [
        reshaped(record, axis_moved(record, x, 0, len(output.shape)), output.shape + own.shape)
        for x, output in zip(_for_each_element(column, own, chunk_size), run.outputs.vars)
    ]


def jacobian(func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None) -> Function:
    """The Jacobian, nested as the results and within each as the arguments. A block has the result's axes first.

    `chunk_size` bounds the number of rows that are computed at a time.
    """
    check_chunk_size(chunk_size)

    def blocks(*args: Any, **kwargs: Any) -> Any:
        run = _by_argnums(func, argnums, has_aux, args, kwargs)
        rows = [run.inputs.tensors(_blocks(run, at, chunk_size)) for at in range(len(run.outputs.vars))]
        found = run.outputs.nested(rows)
        return (found, run.aux) if has_aux else found, _chosen(args, argnums), run.closed

    return transform_of(func, "jacobian", blocks)


def jacrev(func: Function, argnums: Argnums = 0, has_aux: bool = False, *, chunk_size: int | None = None) -> Function:
    """`jacobian`, under the name that JAX and PyTorch give it. Its cost grows with the size of the results."""
    if not callable(func):
        raise TypeError(f"jacrev takes a function, not {type(func).__name__}")
    return jacobian(func, argnums, has_aux=has_aux, chunk_size=chunk_size)


def jacfwd(func: Function, argnums: Argnums = 0, has_aux: bool = False, *, chunk_size: int | None = None) -> Function:
    """The same Jacobian as `jacobian`, by forward mode. Its cost grows with the size of the arguments.

    `chunk_size` bounds the number of columns that are computed at a time.
    """
    check_chunk_size(chunk_size)

    def blocks(*args: Any, **kwargs: Any) -> Any:
        run = _by_argnums(func, argnums, has_aux, args, kwargs)
        columns = [_forward_blocks(run, at, chunk_size) for at in range(len(run.inputs.vars))]
        rows = [run.inputs.tensors([each[at] for each in columns]) for at in range(len(run.outputs.vars))]
        found = run.outputs.nested(rows)
        return (found, run.aux) if has_aux else found, _chosen(args, argnums), run.closed

    return transform_of(func, "jacfwd", blocks)


def hessian(func: Function, argnums: Argnums = 0) -> Function:
    """The Jacobian of the Jacobian."""
    return jacobian(jacobian(func, argnums), argnums)


def _partial_traces(run: Linearised, position: int, chunk_size: int | None) -> Iterator[Tensor]:
    """For each chunk of rows, the sum of the diagonal of the Jacobian of one output by the input in the same place."""
    var = run.outputs.vars[position]
    count = operator.index(math.prod(var.shape))
    step = chunk_size or max(count, 1)
    for start in range(0, count, step):
        chunk = slice(start, start + step) if step < count else None
        (rows,) = _for_each_element(lambda one_hot: [_rows(run, position, one_hot)[position]], var, elements=chunk)
        yield np.trace(wrap(rows).reshape(-1, count), start)


def laplacian(func: Function, argnums: Argnums = 0, *, chunk_size: int | None = None) -> Function:
    """The trace of a scalar function's Hessian: the sum of its second derivatives by each element at `argnums`.

    `chunk_size` bounds the number of the Hessian's rows that are computed at a time.
    """
    check_chunk_size(chunk_size)

    def scalar(*args: Any, **kwargs: Any) -> Any:
        value = func(*args, **kwargs)
        is_real = is_numeric(value) and not is_complex(value)
        _check_scalar(wrap(as_var(value)) if is_real else value, "laplacian", "index it or sum it")
        return value

    def trace(*args: Any, **kwargs: Any) -> Any:
        run = _by_argnums(grad(scalar, argnums), argnums, False, args, kwargs)
        terms = [x for at in range(len(run.outputs.vars)) for x in _partial_traces(run, at, chunk_size)]
        return reduce(operator.add, terms) if terms else Tensor(0.0), _chosen(args, argnums), None

    return transform_of(func, "laplacian", trace)


def hvp(func: Function) -> Function:
    """`hvp(func)(x, v, *args)` is the Hessian of the scalar `func(x, *args)` times `v`, which nests as `x` does."""
    gradient = grad(func)

    def product(x: Any, v: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = Linearised(lambda at: gradient(at, *args, **kwargs), x, name="x")
        return run.inputs.tensors(run.gradients(run.outputs.matched(v, "v"), False)), (x, v), None

    return transform_of(func, "hvp", product)

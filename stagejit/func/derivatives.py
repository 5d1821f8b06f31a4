"""The derivative transforms: `grad`, `vjp`, `jvp`, `jacobian` and those built on them.

All of them use reverse mode. A Jacobian-vector product is computed by transposing a backward pass.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from stagejit.eager.context import GRAD_ENABLED
from stagejit.eager.dynamic import current
from stagejit.eager.handle import read
from stagejit.eager.opaque import transposable_backwards
from stagejit.eager.placement import placed_like
from stagejit.eager.tape import Var, owned, record
from stagejit.eager.tensor import Tensor, converted, wrap
from stagejit.errors import GradientError
from stagejit.func.batched import check_chunk_size, vmap
from stagejit.func.conventions import delivered, is_none_of, transform_of
from stagejit.func.linearised import Linearised, constant_like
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
    return Linearised(call, _chosen(args, argnums), has_aux, name, may_open_aux=is_none_of((args, kwargs)))


def _chosen(args: Any, argnums: Argnums) -> Any:
    return tuple(args[at] for at in argnums) if isinstance(argnums, tuple | list) else args[argnums]


def _value_and_grad(func: Function, argnums: Argnums, has_aux: bool, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    run = _by_argnums(func, argnums, has_aux, args, kwargs)
    value = run.value()
    if not isinstance(value, Tensor) or value.ndim:
        what = f"shape {current(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise GradientError(
            f"grad needs a function that returns one scalar, not {what}; sum it, use jacobian, or pass has_aux=True"
        )
    return value, run.aux, run.inputs.tensors(run.gradients([constant_like(1, run.outputs.vars[0])], False))


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The gradient of a scalar function by the arguments at `argnums`, nested as they are.

    With `has_aux`, `func` returns `(value, aux)` and the new function `(gradient, aux)`.
    """

    def gradient(*args: Any, **kwargs: Any) -> Any:
        _, aux, found = _value_and_grad(func, argnums, has_aux, args, kwargs)
        return (found, aux) if has_aux else found, _chosen(args, argnums)

    return transform_of(func, "grad", gradient)


def value_and_grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but gives `(value, gradient)`, or with `has_aux`, `((value, aux), gradient)`."""

    def both(*args: Any, **kwargs: Any) -> Any:
        value, aux, found = _value_and_grad(func, argnums, has_aux, args, kwargs)
        return ((value, aux) if has_aux else value, found), _chosen(args, argnums)

    return transform_of(func, "value_and_grad", both)


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Gives `func(*primals)` and a function from its cotangents to a tuple of the primals', and then any `aux`."""
    run = Linearised(lambda given: func(*given), primals, has_aux)

    def vjp_fn(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        records = GRAD_ENABLED.get() if create_graph is None else create_graph
        found = run.pull_back(run.outputs.matched(cotangents, "cotangents"), retain_graph, records)
        given = primals, cotangents
        return delivered(run.inputs.tensors(run.completed(found)), given, given)

    value, aux = delivered((run.value(), run.aux), primals, primals)
    return (value, vjp_fn, aux) if has_aux else (value, vjp_fn)


def jvp(func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False) -> tuple[Any, ...]:
    """Gives `func(*primals)`, its derivative along `tangents`, and then any `aux`.

    With `strict`, a result that doesn't depend on the primals raises, and doesn't give zeros.
    """
    if not isinstance(primals, tuple | list):
        raise TypeError("the primals of jvp must be a tuple of arguments, as in jvp(f, (x,), (v,))")
    run = Linearised(lambda given: func(*given), tuple(primals), has_aux)
    directions = run.inputs.matched(tangents, "tangents")

    def pull_back(cotangents: list[Tensor]) -> list[Tensor]:
        return list(map(wrap, run.gradients(list(map(read, cotangents)))))

    # The backward pass is linear in its cotangents, so its derivative by them is the same at any values, such as zeros.
    with transposable_backwards():
        transposed = Linearised(pull_back, [wrap(constant_like(0, var)) for var in run.outputs.vars])
    found = transposed.pull_back(directions, create_graph=GRAD_ENABLED.get())
    if strict and None in found:
        raise GradientError("a result doesn't depend on the primals; with strict=False, its tangent is zero")
    result = run.value(), run.outputs.tensors(transposed.completed(found)), run.aux
    return delivered(result if has_aux else result[:2], (primals, tangents), (primals, tangents))


def _blocks(run: Linearised, position: int, chunk_size: int | None) -> list[Var]:
    """The Jacobian of one output by each input. The other outputs get no cotangent, rather than zeros."""
    output = run.outputs.vars[position]

    def row(cotangent: Var) -> list[Tensor]:
        cotangents = [cotangent if at == position else None for at in range(len(run.outputs.vars))]
        return list(map(wrap, run.gradients(cotangents)))

    if (count := math.prod(output.shape)) == 1:
        rows = row(constant_like(1, output))
    else:  # the one-hot cotangents are made inside `vmap`, chunk by chunk, since together they have count**2 elements
        numbers = np.arange(operator.index(count)).reshape(tuple(map(operator.index, output.shape)))
        places = wrap(placed_like(owned(numbers), output))
        by_place = vmap(lambda at: row(converted(read(at == places), output.dtype)), chunk_size=chunk_size)
        rows = by_place(places.ravel())
    return [reshaped(record, read(x), output.shape + own.shape) for x, own in zip(rows, run.inputs.vars)]


def jacobian(func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None) -> Function:
    """The Jacobian, nested as the results and within each as the arguments. A block has the result's axes first.

    `chunk_size` bounds the number of rows that are computed at a time.
    """
    check_chunk_size(chunk_size)

    def blocks(*args: Any, **kwargs: Any) -> Any:
        run = _by_argnums(func, argnums, has_aux, args, kwargs)
        rows = [run.inputs.tensors(_blocks(run, at, chunk_size)) for at in range(len(run.outputs.vars))]
        found = run.outputs.nested(rows)
        return (found, run.aux) if has_aux else found, _chosen(args, argnums)

    return transform_of(func, "jacobian", blocks)


def hessian(func: Function, argnums: Argnums = 0) -> Function:
    """The Jacobian of the Jacobian."""
    return jacobian(jacobian(func, argnums), argnums)


def hvp(func: Function) -> Function:
    """`hvp(func)(x, v, *args)` is the Hessian of the scalar `func(x, *args)` times `v`, which nests as `x` does."""
    gradient = grad(func)

    def product(x: Any, v: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = Linearised(lambda at: gradient(at, *args, **kwargs), x, name="x")
        return run.inputs.tensors(run.gradients(run.outputs.matched(v, "v"), False)), (x, v)

    return transform_of(func, "hvp", product)

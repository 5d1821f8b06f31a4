"""Loops, branches and checkpoints, with JAX's signatures. A compiled function traces each body once."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, update_wrapper
from typing import Any

import numpy as np

from stagejit.eager.dynamic import Dynamic, as_size, current
from stagejit.eager.interception import is_tracing
from stagejit.eager.tape import Var, record
from stagejit.eager.tensor import converted
from stagejit.errors import UnsupportedError, user_line
from stagejit.func.carries import Leaves, float_dtype_in, fresh
from stagejit.func.conventions import as_var, delivered, is_none_of, is_numeric, is_tensor
from stagejit.func.lanes import Condition
from stagejit.func.loops import run_for_length, run_recomputed, run_while_flagged
from stagejit.func.nesting import flatten_data, is_array
from stagejit.ir.sizes import Size
from stagejit.ir.types import BOOL, INT64, Type
from stagejit.ops.arithmetic import add, less, not_
from stagejit.tracing.control import (
    BRANCH,
    Construct,
    MustUnrollError,
    apply_branches,
)
from stagejit.trees import unflatten

_NOT_GIVEN: Any = object()
_Flat = tuple[Sequence[Var], Sequence[Var]]


def _check_callable(**functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}")


def _check_unroll(unroll: Any) -> None:
    if unroll is not None and (not isinstance(unroll, int | np.integer) or unroll < 0):
        raise ValueError(f"unroll must be a bool or an integer that isn't negative, not {unroll!r}")


def _scalar(value: Any, kinds: str, requirement: str) -> Var:
    if not is_numeric(value):
        raise TypeError(f"{user_line()}: {requirement}, not {type(value).__name__}")
    if (var := as_var(value)).shape or var.dtype.kind not in kinds:
        raise TypeError(f"{user_line()}: {requirement}, not {Type(var.dtype, current(var.shape))}")
    return var


def _common_length(sliced: Leaves, length: Any) -> Any:
    for path, var in zip(sliced.paths, sliced.vars):
        if not var.shape:
            raise ValueError(f"scan takes rows of {path}, which has no axes")
    lengths = {path: var.shape[0] for path, var in zip(sliced.paths, sliced.vars)}
    lengths |= {} if length is None else {"length": as_size(length)}
    if not lengths:
        raise ValueError("scan needs arrays in xs, or else a length")
    if len(set(map(current, lengths.values()))) > 1:
        raise ValueError(f"scan's lengths differ: {', '.join(f'{x} is {current(n)}' for x, n in lengths.items())}")
    if len(sizes := set(lengths.values())) > 1:  # they agree in this call only, so the trace must fix them
        sizes = set(map(int, sizes))
    if (size := sizes.pop()) < 0:
        raise ValueError(f"scan's length must not be negative, but is {current(size)}")
    return size


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    checkpoint: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each row `x` of `xs`. Gives the last carry, and the `y`s stacked.

    init: the first carry. Its structure, shapes and dtypes must stay the same.
    xs: nested arrays with a common first axis, or None for a loop of `length` iterations.
    reverse: goes from the last row to the first. Each `y` still lies in the row of its `x`.
    unroll: is a hint, which the compiler has no use for.
    checkpoint: makes the memory of a compiled derivative grow as the square root of the length, for one more run.
    """
    _check_callable(f=f)
    _check_unroll(unroll)
    dtype = float_dtype_in(init, xs)
    carry, sliced = Leaves(init, "carry", dtype), Leaves(xs, "xs")
    count = _common_length(sliced, length)
    stacked: dict[tuple[Type, ...], Leaves] = {}  # for the types of the carry, of which the last ones count

    def step(carries: Sequence[Var], rows: Sequence[Var]) -> _Flat:
        types, returned = tuple(carry.types), f(carry.nested(carries), sliced.nested(rows))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(f"{user_line()}: the body of scan must return a pair, (carry, y); y may be None")
        carries = carry.matched(returned[0], "the body of scan must keep the type of its carry")
        if types in stacked:
            return carries, stacked[types].matched(returned[1], "each y of a scan must have the same type")
        return carries, stacked.setdefault(types, Leaves(returned[1], "y", dtype)).vars

    carries, stacks = run_for_length(
        Construct("scan", f), step, carry.vars, sliced.vars, count, bool(reverse), bool(checkpoint)
    )
    return delivered((carry.nested(carries), [*stacked.values()][-1].nested(stacks)), (init, xs))


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any, *, checkpoint: bool = False
) -> Any:
    """Runs `value = body_fun(value)` while `cond_fun(value)` is true. It has derivatives in both modes.

    init_val: the first value. Its structure, shapes and dtypes must stay the same.
    checkpoint: as for `scan`.
    """
    _check_callable(cond_fun=cond_fun, body_fun=body_fun)
    carry = Leaves(init_val, "carry", float_dtype_in(init_val))

    def flagged(carries: Sequence[Var]) -> list[Var]:
        return [_scalar(cond_fun(carry.nested(carries)), "b", "cond_fun must give one boolean"), *carries]

    def step(carries: Sequence[Var], _rows: Sequence[Var]) -> _Flat:
        returned = body_fun(carry.nested(carries[1:]))
        return flagged(carry.matched(returned, "the body of while_loop must keep the type of its carry")), ()

    construct = Construct("while_loop", cond_fun, body_fun)
    return delivered(carry.nested(run_while_flagged(construct, step, flagged(carry.vars), checkpoint)[1:]), init_val)


def _is_known_at_the_start(bound: Any) -> bool:
    """Whether a bound is a plain integer or a size, as opposed to data or a number argument that varies."""
    if type(bound) is Dynamic:
        return isinstance(bound.formula, Size) or not bound.is_live
    return isinstance(bound, int | np.integer)


def fori_loop(
    lower: Any,
    upper: Any,
    body_fun: Callable[[Any, Any], Any],
    init_val: Any,
    *,
    unroll: int | bool | None = None,
    checkpoint: bool = False,
) -> Any:
    """Runs `value = body_fun(i, value)` for each `i` from `lower` up to, but without, `upper`.

    The bounds may be tensors, and `i` is always one. `init_val`, `unroll` and `checkpoint` are as for `scan`.
    """
    _check_callable(body_fun=body_fun)
    _check_unroll(unroll)
    first, stop = (_scalar(x, "iu", "a bound of fori_loop must be one integer") for x in (lower, upper))
    typed = [var.dtype for x, var in ((lower, first), (upper, stop)) if not isinstance(x, int)]
    first, stop = (converted(x, np.result_type(*typed) if typed else INT64) for x in (first, stop))
    carry, construct = Leaves(init_val, "carry", float_dtype_in(init_val)), Construct("fori_loop", body_fun)

    def step(carries: Sequence[Var], _rows: Sequence[Var]) -> _Flat:
        returned = body_fun(fresh(carries[0]), carry.nested(carries[1:]))
        following = carry.matched(returned, "the body of fori_loop must keep the type of its carry")
        return [record(add, carries[0], 1), *following], ()

    def flagged(carries: Sequence[Var]) -> list[Var]:
        return [record(less, carries[0], stop), *carries]

    def flagged_step(carries: Sequence[Var], _rows: Sequence[Var]) -> _Flat:
        return flagged(step(carries[1:], ())[0]), ()

    carries: Sequence[Var] = [first, *carry.vars]
    if not (_is_known_at_the_start(lower) and _is_known_at_the_start(upper)):
        carries = run_while_flagged(construct, flagged_step, flagged(carries), checkpoint)[1:]
    elif (length := as_size(upper) - as_size(lower)) > 0:
        carries, _ = run_for_length(construct, step, carries, (), length, checkpoint=checkpoint)
    return delivered(carry.nested(carries[1:]), (lower, upper, init_val))


def _with_fresh_arrays(value: Any) -> Any:
    """Arguments for a body, which may write to them without changing the caller's."""
    leaves, tree = flatten_data(value, is_array)
    return unflatten(tree, (fresh(as_var(x)) if is_array(x) else x for x in leaves))


class _Branches:
    """Runs the branches of one `cond`, and holds their results to one type."""

    def __init__(self, operands: tuple[Any, ...]) -> None:
        self._operands = operands
        self.results: Leaves | None = None

    def run(self, function: Callable[..., Any], *_arguments: Any) -> list[Var]:
        returned = function(*_with_fresh_arrays(self._operands))
        if self.results is not None:
            return self.results.matched(returned, "the branches of cond must give the same types")
        self.results = Leaves(returned, "result", float_dtype_in(self._operands))
        return self.results.vars

    def traced(self, is_true: Var, true_fun: Callable[..., Any], false_fun: Callable[..., Any]) -> Sequence[Var]:
        construct = Construct("cond", true_fun, false_fun, self._operands)
        if_true, if_false = (construct.once(partial(self.run, x), BRANCH) for x in (true_fun, false_fun))
        if [x.dtype for x in if_true.carries] != [x.dtype for x in if_false.carries]:
            if_true = construct.once(partial(self.run, true_fun), BRANCH)  # its Python number takes the other's dtype
        return apply_branches(is_true, if_true, if_false)

    def chosen(self, is_true: Var, true_fun: Callable[..., Any], false_fun: Callable[..., Any]) -> Sequence[Var]:
        if is_tracing() and type(is_true.data) is not np.ndarray:
            with suppress(MustUnrollError):
                return self.traced(is_true, true_fun, false_fun)
        condition = Condition(is_true)
        if condition.holds_for_all or not condition.holds_for_any:
            return self.run(true_fun if condition.holds_for_any else false_fun)
        if_true = condition.run(partial(self.run, true_fun), ())
        if_false = Condition(record(not_, is_true)).run(partial(self.run, false_fun), ())
        return [condition.select(converted(x, y.dtype), y) for x, y in zip(if_true, if_false)]


def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any, operand: Any = _NOT_GIVEN
) -> Any:
    """`true_fun(*operands)` if `pred` isn't zero, and otherwise `false_fun(*operands)`. Only that branch runs.

    The results of both must have the same structure, shapes and dtypes.
    """
    _check_callable(true_fun=true_fun, false_fun=false_fun)
    if operand is not _NOT_GIVEN:
        if operands:
            raise TypeError("cond takes either operands or the keyword `operand`, not both")
        operands = (operand,)
    branches = _Branches(operands)
    is_true = converted(_scalar(pred, "biuf", "the condition of cond must be one boolean or number"), BOOL)
    results = branches.chosen(is_true, true_fun, false_fun)
    assert branches.results is not None
    return delivered(branches.results.nested(results), (pred, operands))


def _unshared(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def checkpoint(
    fun: Callable[..., Any], *, prevent_cse: bool = True, policy: Any = None, static_argnums: Any = ()
) -> Callable[..., Any]:
    """`fun`, whose derivative computes its intermediate values again instead of keeping them. Its results are copies.

    An argument that isn't an array is always static, and the second run is never merged with the first. So
    `static_argnums` and `prevent_cse` change nothing. A `policy` is refused.
    """
    _check_callable(fun=fun)
    if policy is not None:
        raise UnsupportedError("checkpoint takes no policy; checkpoint only the parts that are to be recomputed")

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        found: list[Any] = []  # the leaves of the result, and its tree

        def run() -> list[Var]:
            found[:] = flatten_data(fun(*args, **kwargs), is_tensor, is_none_of((args, kwargs)))
            return [as_var(x) for x in found[0] if is_tensor(x)]

        results = map(fresh, run_recomputed(Construct("checkpoint", fun, args, kwargs), run))
        return unflatten(found[1], (next(results) if is_tensor(x) else _unshared(x) for x in found[0]))

    return update_wrapper(checkpointed, fun, updated=())

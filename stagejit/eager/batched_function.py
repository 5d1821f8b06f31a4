"""How a `vmap` calls an `sj.Function`, and how the tape outside it comes to use that function's backward."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from stagejit.eager.conversions import with_plain_refusals
from stagejit.eager.function_call import FunctionCall, is_among
from stagejit.eager.function_node import Context, var_of
from stagejit.eager.handle import read
from stagejit.eager.interception import intercepting
from stagejit.eager.opaque import trace_opaque
from stagejit.eager.tape import Var, record
from stagejit.eager.tensor import Tensor, shape_of, wrap
from stagejit.errors import TracingError, UnsupportedError
from stagejit.ops.shaping import sum_to
from stagejit.trees import flatten, unflatten

if TYPE_CHECKING:
    from stagejit.eager.batcher import Batcher


def apply_once_outside(batcher: Batcher, call: FunctionCall) -> Any:
    """Makes a call that has no mapped argument, and so is the same for every example."""
    given = {id(x): read(x) for x in call.args if isinstance(x, Tensor)}
    with batcher.outside():
        outer = {key: wrap(var) for key, var in given.items()}
        returned = call.function.apply(*[outer.get(id(x), x) for x in call.args])
        results = returned if isinstance(returned, tuple) else [returned]
        if any(is_among(x, results) for x in outer.values()):
            raise UnsupportedError(f"inplace {call.function.__name__} not supported under vmap; work on a copy")
        found = [read(x) if isinstance(x, Tensor) else x for x in results]
    results = tuple(wrap(x) if type(x) is Var else x for x in found)
    return results if isinstance(returned, tuple) else results[0]


def backward_on_batch_or_each(batcher: Batcher, function: Any, context: Context, cotangents: Sequence[Any]) -> Any:
    """Runs a backward on a batch of cotangents. If it needs their values, it is run on each example in turn."""
    saved = vars(context)["saved_tensors"]  # an attribute access would count as a read by the backward
    with suppress(TracingError):  # NumPy hides this error behind a ValueError if the backward stores into an ndarray
        copies = [x if x is None else wrap(read(x)) for x in cotangents]  # the failed attempt may write to them
        return with_plain_refusals(function.backward, [copy(context), *copies], {})

    def on_one(*values: Any) -> tuple[Any, ...]:
        own = copy(context)
        own.saved_tensors = values[: len(saved)]
        returned = function.backward(own, *values[len(saved) :])
        gradients = returned if isinstance(returned, tuple | list) else [returned]
        return tuple(g if g is None else wrap(var_of(g)) for g in gradients)

    return trace_opaque(batcher, f"{function.__name__}.backward", on_one, [*saved, *cotangents])


def call_on_whole_batches(batcher: Batcher, call: FunctionCall) -> FunctionCall:
    """A call that has run under the batcher, as the outer tape sees it. Its backward maps the user's backward."""
    function, args = call.function, call.args
    outer: dict[int, tuple[Tensor, bool]] = {}  # by a tensor's id, its counterpart outside and whether that is batched

    def add_counterpart(value: Any, var: Any, is_batched: bool) -> Tensor:
        with batcher.outside():
            outer[id(value)] = wrap(var), is_batched
        return outer[id(value)][0]

    def counterpart(value: Any) -> tuple[Any, bool]:
        if isinstance(value, Tensor) and id(value) not in outer:
            add_counterpart(value, *batcher.outer_value(read(value)))
        return outer.get(id(value), (value, False))

    outer_args = [counterpart(x)[0] for x in args]
    inputs = {id(x): outer[id(x)] for x in args if id(x) in outer and not is_among(x, call.dirty)}
    outer_results = [
        add_counterpart(x, batcher.outer_batch(var_of(x)), True)
        if isinstance(x, Tensor | np.ndarray | np.generic)
        else x
        for x in call.results
    ]
    outer |= inputs  # an argument that is saved and also returned is saved as the argument

    # Any attribute of the context may hold a mapped tensor, so the outer call saves all of its tensors.
    leaves, tree = flatten(dict(vars(call.context)))
    places = [at for at, x in enumerate(leaves) if isinstance(x, Tensor)]
    saved = [counterpart(leaves[at]) for at in places]
    others = dict(enumerate(None if isinstance(x, Tensor) else x for x in leaves))
    flags, size, new_batcher = [flag for _, flag in saved], batcher.size, type(batcher)
    shapes = {at: shape_of(x) for at, x in enumerate(args) if isinstance(x, Tensor)}

    def backward(outer_context: Any, *cotangents: Any) -> list[Any]:
        again, context = new_batcher(size), copy(outer_context)
        given = [None if x is None else read(x) for x in (*outer_context.saved_tensors, *cotangents)]
        with intercepting(again), again:
            # These are copies, since a backward may write to what it is given.
            lanes = [x and wrap(read(again.argument(x, flag))) for x, flag in zip(given, flags + [True] * len(given))]
            vars(context).update(unflatten(tree, iter((others | dict(zip(places, lanes))).values())))
            returned = function.backward(context, *lanes[len(places) :])
            wholes = [
                None if g is None else again.outer_batch(sum_to(record, (var := var_of(g)), shapes.get(at, var.shape)))
                for at, g in enumerate(returned if isinstance(returned, tuple | list) else [returned])
            ]
        return [x and wrap(x) for x in wholes]

    whole = FunctionCall(SimpleNamespace(__name__=function.__name__, _traceable=True, backward=backward), outer_args)
    with batcher.outside():
        whole.context = Context(tuple(isinstance(x, Tensor) and x.requires_grad for x in outer_args))
    whole.context.save_for_backward(*[x for x, _ in saved])
    whole.results, whole.unconnected = outer_results, {"saved_tensors"} if call.unconnected else set()
    return whole

"""A call of a traceable `Function` under `vmap`, as the tape outside must see it: with its own backward, batched."""

from collections.abc import Sequence
from copy import copy
from types import SimpleNamespace
from typing import Any

import numpy as np

from stagejit.eager.batcher import Batcher
from stagejit.eager.context import intercepting
from stagejit.eager.handle import read
from stagejit.eager.tape import owned, record
from stagejit.eager.tensor import Tensor, as_supported_array, shape_of, wrap
from stagejit.ops.shaping import sum_to
from stagejit.trees import flatten, unflatten


def var_of(value: Any) -> Any:
    return read(value) if isinstance(value, Tensor) else owned(as_supported_array(value))


def seen_from_outside(
    batcher: Batcher, function: Any, context: Any, args: Sequence[Any], results: Sequence[Any], dirty: Sequence[Any]
) -> tuple[Any, Any, list[Any], list[Any]]:
    """The function, the context, the arguments and the results of the same call, made on whole batches."""
    outer: dict[int, tuple[Tensor, bool]] = {}

    def open_up(value: Any, var: Any, is_batched: bool) -> Tensor:
        with batcher.outside():
            outer[id(value)] = wrap(var), is_batched
        return outer[id(value)][0]

    def opened(value: Any) -> tuple[Any, bool]:
        if isinstance(value, Tensor) and id(value) not in outer:
            open_up(value, *batcher.opened(read(value)))
        return outer.get(id(value), (value, False))

    outer_args = [opened(x)[0] for x in args]
    inputs = {id(x): outer[id(x)] for x in args if id(x) in outer and not any(x is y for y in dirty)}
    outer_results = [
        open_up(x, batcher.whole(var_of(x)), True) if isinstance(x, Tensor | np.ndarray | np.generic) else x
        for x in results
    ]
    outer |= inputs  # an argument that is saved and also returned is saved as the argument

    # The context's own attributes may hold lanes too, so all of its tensors are saved.
    leaves, tree = flatten(dict(vars(context)))
    places = [at for at, x in enumerate(leaves) if isinstance(x, Tensor)]
    saved = [opened(leaves[at]) for at in places]
    others = dict(enumerate(None if isinstance(x, Tensor) else x for x in leaves))
    flags, size = [flag for _, flag in saved], batcher.size
    shapes = {at: shape_of(x) for at, x in enumerate(args) if isinstance(x, Tensor)}

    def backward(own: Any, *cotangents: Any) -> list[Any]:
        again, inner = Batcher(size), copy(own)
        given = [None if x is None else read(x) for x in (*own.saved_tensors, *cotangents)]
        with intercepting(again), again:
            # Copies, since a backward may write to what it is given.
            lanes = [x and wrap(read(again.argument(x, flag))) for x, flag in zip(given, flags + [True] * len(given))]
            vars(inner).update(unflatten(tree, iter((others | dict(zip(places, lanes))).values())))
            returned = function.backward(inner, *lanes[len(places) :])
            wholes = [
                None if g is None else again.whole(sum_to(record, (var := var_of(g)), shapes.get(at, var.shape)))
                for at, g in enumerate(returned if isinstance(returned, tuple | list) else [returned])
            ]
        return [x and wrap(x) for x in wholes]

    with batcher.outside():
        own = type(context)(tuple(isinstance(x, Tensor) and x.requires_grad for x in outer_args))
    own.save_for_backward(*[x for x, _ in saved])
    return (
        SimpleNamespace(__name__=function.__name__, _traceable=True, backward=backward),
        own,
        outer_args,
        outer_results,
    )

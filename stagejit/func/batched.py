"""`vmap`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from stagejit.devices import HOST, library_of
from stagejit.eager.batcher import Batcher
from stagejit.eager.context import intercepting
from stagejit.eager.conversions import with_plain_refusals
from stagejit.eager.dynamic import current
from stagejit.eager.handle import read
from stagejit.eager.placement import device_name, placed_like
from stagejit.eager.tape import Var, record
from stagejit.eager.tensor import Tensor, wrap
from stagejit.func.conventions import as_var, is_numeric, leaves_like, transform_of
from stagejit.ir.layout import Span, along
from stagejit.ops.batching import axis_moved
from stagejit.ops.movement import concatenate, slice_
from stagejit.trees import flatten, paths, unflatten


def check_chunk_size(chunk_size: int | None) -> None:
    if chunk_size is not None and operator.index(chunk_size) < 1:
        raise ValueError(f"chunk_size must be positive or None, not {chunk_size}")


def _axis(dim: Any, rank: int, name: str) -> int:
    if isinstance(dim, bool) or not isinstance(dim, int | np.integer):
        raise TypeError(f"the axis for {name} must be an integer or None, not {dim!r}")
    return normalize_axis_index(int(dim), rank, name)


def _as_tensor(value: Any, remote: Var | None) -> Tensor:
    return wrap(as_var(value) if remote is None else placed_like(as_var(value), remote))


def _batches(leaves: Sequence[Any], dims: Sequence[Any], names: Sequence[str]) -> tuple[dict[int, Var], int]:
    """The mapped leaves, with their batch's axis first, and its size."""
    batches = {}
    for at, (leaf, dim, name) in enumerate(zip(leaves, dims, names)):
        if dim is not None and leaf is not None:
            if not is_numeric(leaf) or not (var := as_var(leaf)).shape:
                raise ValueError(f"vmap can't map over {name}, which has no axis; give it None in in_dims")
            batches[at] = axis_moved(record, var, _axis(dim, len(var.shape), name), 0)
    sizes = {var.shape[0]: names[at] for at, var in batches.items()}
    if not sizes:
        raise ValueError("vmap needs a positional argument to map over")
    if len(sizes) > 1:
        listed = " and ".join(f"{current(size)} in {name}" for size, name in sizes.items())
        raise ValueError(f"the mapped axes must have one size, but have {listed}")
    return batches, next(iter(sizes))


def _mapped(fn: Callable[..., Any], call: Any, in_dims: Any, out_dims: Any, randomness: str, chunk: int | None) -> Any:
    leaves, tree = flatten(call)
    assert tree is not None
    dims = leaves_like(tree.children[0], in_dims, "in_dims", repeats=True)
    # As in a compiled function, arrays become tensors on the others' device. So a mapped index can be looked up in one.
    leaves = [Tensor(x) if library_of(x) else x for x in leaves]
    remote = next((var for x in leaves if isinstance(x, Tensor) and device_name(var := read(x)) != HOST), None)
    leaves = [_as_tensor(x, remote) if isinstance(x, np.ndarray) and x.dtype.kind in "biuf" else x for x in leaves]
    batches, size = _batches(leaves, dims, list(paths(tree.children[0], "args")))
    spans = [Span(0, size)]
    if chunk is not None and size > chunk:
        spans = [Span(start, min(chunk, size - start)) for start in range(0, size, chunk)]
    pieces: list[list[Any]] = []
    draws: Sequence[Var] = ()
    for span in spans:
        batcher, parts = Batcher(span.length, randomness, draws), batches
        if len(spans) > 1:
            parts = {at: record(slice_, x, window=along(x.shape, 0, span)) for at, x in batches.items()}
        with intercepting(batcher), batcher:
            given = [batcher.argument(parts[at]) if at in parts else leaf for at, leaf in enumerate(leaves)]
            args, kwargs = unflatten(tree, iter(given))
            results, result_tree = flatten(with_plain_refusals(fn, args, kwargs))
            # As in torch.func, a single result may have its axis in a tuple.
            own = out_dims[0] if result_tree is None and type(out_dims) is tuple and len(out_dims) == 1 else out_dims
            places = list(zip(leaves_like(result_tree, own, "out_dims", repeats=True), paths(result_tree, "result")))
            pieces.append([_collected(batcher, result, *place, remote) for result, place in zip(results, places)])
        draws = batcher.draws
    return unflatten(result_tree, (_joined(parts, dim, name) for (dim, name), *parts in zip(places, *pieces)))


def _collected(batcher: Batcher, result: Any, dim: Any, name: str, remote: Var | None) -> Any:
    if result is None or (dim is None and not is_numeric(result)):
        return result
    if not is_numeric(result):
        raise TypeError(f"vmap can't stack {name}, a {type(result).__name__}; give it None in out_dims")
    var = as_var(result if isinstance(result, Tensor) else _as_tensor(result, remote))
    if dim is not None:
        return batcher.whole(var)
    var, is_batched = batcher.opened(var)
    if is_batched:
        raise ValueError(f"{name} differs from example to example, so its out_dims can't be None")
    return var


def _joined(parts: Sequence[Any], dim: Any, name: str) -> Any:
    if type(parts[0]) is not Var:
        return parts[0]
    if dim is None:
        return wrap(parts[0])
    whole = record(concatenate, *parts, axis=0) if len(parts) > 1 else parts[0]
    return wrap(axis_moved(record, whole, 0, _axis(dim, len(whole.shape), name)))


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """`func`, which takes one example, as a function of a batch of them. It runs once, on the whole batch.

    in_dims: the batch's axis in each positional argument, or None for one that the examples share. It nests as
        the arguments do, and an item may stand for a whole container. Keyword arguments are shared.
    out_dims: likewise, where the batch's axis goes in each result.
    randomness: whether `sj.random` draws are "different" for each example, the "same", or an "error".
    chunk_size: runs at most this many examples at a time, which bounds the memory.
    """
    if randomness not in ("error", "different", "same"):
        raise ValueError(f"randomness must be 'error', 'different' or 'same', not {randomness!r}")
    check_chunk_size(chunk_size)
    return transform_of(
        func, "vmap", lambda *args, **kwargs: _mapped(func, (args, kwargs), in_dims, out_dims, randomness, chunk_size)
    )

"""`vmap`: finds the batch axes, runs the function once under a `Batcher`, and stacks its results."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from stagejit.devices import HOST, library_of
from stagejit.eager.batcher import Batcher
from stagejit.eager.complex_tensor import is_complex
from stagejit.eager.conversions import with_plain_refusals
from stagejit.eager.dynamic import current
from stagejit.eager.handle import read
from stagejit.eager.interception import intercepting
from stagejit.eager.placement import device_name, placed_like
from stagejit.eager.tape import Var, record
from stagejit.eager.tensor import Tensor, wrap
from stagejit.func.conventions import as_var, is_numeric, transform_of
from stagejit.func.nesting import flatten_data, is_array, leaves_like
from stagejit.ir.layout import Span, along
from stagejit.ops.batching import axis_moved
from stagejit.ops.movement import concatenate, slice_
from stagejit.trees import Tree, contains, flatten, is_dataclass, paths, unflatten


def check_chunk_size(chunk_size: int | None) -> None:
    if chunk_size is not None and operator.index(chunk_size) < 1:
        raise ValueError(f"chunk_size must be positive or None, not {chunk_size}")


def _axis(dim: Any, rank: int, name: str) -> int:
    if isinstance(dim, bool) or not isinstance(dim, int | np.integer):
        raise TypeError(f"the axis for {name} must be an integer or None, not {dim!r}")
    return normalize_axis_index(int(dim), rank, name)


def _as_tensor(value: Any, on_device: Var | None) -> Tensor:
    return wrap(as_var(value) if on_device is None else placed_like(as_var(value), on_device))


def _batches(leaves: Sequence[Any], dims: Sequence[Any], names: Sequence[str]) -> tuple[dict[int, Var], int]:
    """Each mapped leaf by its position, with the batch axis moved to the front, and the size of the batch."""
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


def _arguments(call: Any, in_dims: Any) -> tuple[list[Any], Tree, list[Any], list[Any]]:
    """The leaves and the tree of `(args, kwargs)`, each positional leaf's axis, and the dataclasses that were opened.

    Only a dataclass that is mapped over is opened. The function gets any other as the very object that was passed.
    """
    leaves, tree = flatten(call)
    assert tree is not None
    dims = leaves_like(tree.children[0], in_dims, "in_dims", repeats=True)
    mapped = [leaf for leaf, dim in zip(leaves, dims) if dim is not None and is_dataclass(leaf)]
    if mapped or any(map(is_complex, leaves)):
        leaves, tree = flatten_data(call, is_array, lambda x: any(x is each for each in mapped))
        assert tree is not None
        dims = leaves_like(tree.children[0], in_dims, "in_dims", repeats=True)
    return leaves, tree, dims, mapped


def _results(returned: Any, out_dims: Any, batcher: Batcher) -> tuple[list[Any], Tree | None, list[Any]]:
    """The leaves and the tree of the result, and each leaf's axis.

    A dataclass whose axis is None is opened only if it holds tensors that could not otherwise leave the `vmap`.
    """
    leaves, tree = flatten(returned)
    if tree is None and type(out_dims) is tuple and len(out_dims) == 1:
        (out_dims,) = out_dims  # as in torch.func, a single result may have its axis in a tuple
    dims = leaves_like(tree, out_dims, "out_dims", repeats=True)
    if not any(is_dataclass(x) or is_complex(x) for x in leaves):
        return leaves, tree, dims

    def was_made_inside(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf._interceptor is batcher

    opened = [
        x for x, dim in zip(leaves, dims) if is_dataclass(x) and (dim is not None or contains(x, was_made_inside))
    ]
    leaves, tree = flatten_data(returned, is_array, lambda x: any(x is each for each in opened))
    return leaves, tree, leaves_like(tree, out_dims, "out_dims", repeats=True)


def _run_mapped(
    fn: Callable[..., Any], call: Any, in_dims: Any, out_dims: Any, randomness: str, chunk: int | None
) -> tuple[Any, Any, Any]:
    """Gives the stacked results, the dataclasses that were mapped over, and those that are returned unchanged."""
    leaves, tree, dims, opened = _arguments(call, in_dims)
    # Every array becomes a tensor, even a shared one, so that a mapped index can look it up. As in a compiled
    # function, host arrays move to the device of the other arguments.
    leaves = [Tensor(x) if library_of(x) else x for x in leaves]
    on_device = next((var for x in leaves if isinstance(x, Tensor) and device_name(var := read(x)) != HOST), None)
    leaves = [_as_tensor(x, on_device) if isinstance(x, np.ndarray) and x.dtype.kind in "biuf" else x for x in leaves]
    batches, size = _batches(leaves, dims, list(paths(tree.children[0], "args")))
    spans = [Span(0, size)]
    if chunk is not None and size > chunk:
        spans = [Span(start, min(operator.index(chunk), size - start)) for start in range(0, size, chunk)]
    pieces: list[list[Any]] = []
    draws: Sequence[Var] = ()
    for span in spans:
        batcher, parts = Batcher(span.length, randomness, draws), batches
        if len(spans) > 1:
            parts = {at: record(slice_, x, window=along(x.shape, 0, span)) for at, x in batches.items()}
        with intercepting(batcher), batcher:
            given = [batcher.argument(parts[at]) if at in parts else leaf for at, leaf in enumerate(leaves)]
            args, kwargs = unflatten(tree, iter(given))
            results, result_tree, axes = _results(with_plain_refusals(fn, args, kwargs), out_dims, batcher)
            places = list(zip(axes, paths(result_tree, "result")))
            pieces.append([_collected(batcher, result, *place, on_device) for result, place in zip(results, places)])
        draws = batcher.draws
    joined = (_joined(parts, dim, name) for (dim, name), *parts in zip(places, *pieces))
    return unflatten(result_tree, joined), opened, list(filter(is_dataclass, results))


def _collected(batcher: Batcher, result: Any, dim: Any, name: str, on_device: Var | None) -> Any:
    """One result of one chunk as the code outside sees it, with the batch axis first unless `dim` is None."""
    if result is None or (dim is None and not is_numeric(result)):
        return result
    if not is_numeric(result):
        raise TypeError(f"vmap can't stack {name}, a {type(result).__name__}; give it None in out_dims")
    var = as_var(result if isinstance(result, Tensor) else _as_tensor(result, on_device))
    if dim is not None:
        return batcher.outer_batch(var)
    var, is_batched = batcher.outer_value(var)
    if is_batched:
        raise ValueError(f"{name} differs from example to example, so its out_dims can't be None")
    return var


def _joined(parts: Sequence[Any], dim: Any, name: str) -> Any:
    """One result, from the `parts` that the chunks gave, with the batch axis at `dim`."""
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

    def mapped(*args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        return _run_mapped(func, (args, kwargs), in_dims, out_dims, randomness, chunk_size)

    return transform_of(func, "vmap", mapped)


def _mapped(*arguments: Any) -> Any:
    """cloudpickle stores the bytecode of a transformed function, and that of release 0.1.0 calls this by name."""
    return _run_mapped(*arguments)[0]

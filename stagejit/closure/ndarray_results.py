"""The results of a function that was compiled with `ndarrays=True`."""

from typing import Any

from stagejit.eager.context import GRAD_ENABLED
from stagejit.eager.conversions import is_transformed
from stagejit.eager.interception import is_intercepted, is_tracing, under_vmap
from stagejit.eager.tensor import Tensor, edges_of
from stagejit.tracing.records import NeedsEagerError
from stagejit.trees import flatten, flatten_opening, unflatten


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Tensor)


def as_ndarrays(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Each tensor becomes a copy on the host, which the caller may write to, as SciPy's solvers do.

    Tensors stay tensors in a trace, under `vmap`, and wherever the caller is taking a gradient.
    """
    leaves, tree = flatten_opening(result, _is_tensor, (args, kwargs))
    if GRAD_ENABLED.get() and (edges := edges_of(leaves)):
        if edges_of(flatten((args, kwargs))[0]) or is_transformed(edges):
            return result
        # In a trace the result must stay a tensor, which would carry a gradient that the eager call's ndarray lacks.
        if is_tracing() and not under_vmap():
            raise NeedsEagerError("it calls a function with ndarrays=True, which captures a tensor that requires grad")
    if is_intercepted():
        return result
    return unflatten(tree, (x.numpy().copy() if isinstance(x, Tensor) else x for x in leaves))

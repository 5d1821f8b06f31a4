"""`sj.trace`: one trace of a function, which never runs that function again."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from stagejit.backends.counters import TOTALS
from stagejit.closure.cache import Args, Kwargs
from stagejit.closure.compile import checked_options
from stagejit.closure.device_arguments import as_tensors
from stagejit.closure.listing import stage_listing
from stagejit.closure.signature import ArrayKind, Signature
from stagejit.closure.stored import StoredCache, StoredFunction, StoredTrace
from stagejit.eager.tensor import Tensor
from stagejit.errors import TracingError
from stagejit.ir.graph import Graph
from stagejit.stages.stage import Options
from stagejit.trace import trace_function
from stagejit.tracing.records import NeedsEagerError


def _types_only(signature: Signature) -> Signature:
    leaves = [ArrayKind(True, x.type, False) if isinstance(x, ArrayKind) else x for x in signature.leaves]
    return signature._replace(leaves=tuple(leaves), grad_enabled=True)


def _error(stored: StoredTrace, signature: Signature, reason: str) -> Exception:
    """Says why the trace doesn't serve a call."""
    if difference := _types_only(signature).difference_from(_types_only(stored.signature)):
        return ValueError(f"the arguments differ from those that were traced: {difference}")
    if not stored.can_adapt(signature.grad_enabled):
        reason = signature.difference_from(stored.signature) or reason or "a captured tensor changed in requires_grad"
        return ValueError(f"this trace holds only for the gradients that it was traced with: {reason}")
    return TracingError(f"a trace can't serve this call: {reason}")


class Trace(StoredFunction):
    """A traced graph. Call it with arguments of the dtypes and shapes that it was traced with."""

    def __init__(self, stored: StoredTrace, options: Options) -> None:
        self._stored, self._options = stored, options
        self._cache = StoredCache([stored], options, partial(_error, stored))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Trace":
        """Like a Python function, a trace is its own copy, and goes on using the tensors that it captured."""
        return self

    @property
    def graph(self) -> Graph:
        """The forward graph, exactly as it was traced."""
        return self._stored.traced.graph

    def _fall_back(self, reason: str, args: Args, kwargs: Kwargs) -> NoReturn:
        raise TracingError(f"a trace can't serve this call: {reason}")

    def __repr__(self) -> str:
        return str(stage_listing(self._cache.replays_of(0)[0], lowered=False))


def trace(fn: Callable[..., Any], args: Sequence[Any], nderivs: int | None = 0) -> tuple[Trace, Any]:
    """Traces `fn(*args)`, and gives the trace and the result. Constants are snapshots, and aren't guarded."""
    args = (args,) if isinstance(args, Tensor | np.ndarray) else tuple(args)
    args, options = as_tensors(args, {})[0], checked_options(nderivs)
    TOTALS.traces += 1
    try:
        made = Trace(StoredTrace(Signature.of(args, {}), trace_function(fn, args, {})), options)
    except NeedsEagerError as error:
        raise TracingError(f"this call can't be traced: {error}") from None
    return made, made(*args)

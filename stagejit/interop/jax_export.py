"""`sj.interop.to_jax`: traces a function of tensors, and binds its graph to JAX's arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.sharding import NamedSharding, auto_axes
from jax.sharding import PartitionSpec as P

from stagejit.backends.counters import TOTALS
from stagejit.backends.jax.precision import as_jax, narrowed
from stagejit.closure.cache import MOST_KEPT, Args, Kwargs, Lookup, ReplayFamily, TraceCache
from stagejit.closure.captured.state import CapturedState
from stagejit.closure.guards import Miss
from stagejit.closure.replay import Match, Replay, operands_of
from stagejit.closure.signature import Signature, Static, static_key
from stagejit.eager.context import GradMode
from stagejit.eager.handle import Storage
from stagejit.eager.interception import intercepting
from stagejit.eager.tape import new_var
from stagejit.eager.tensor import Tensor, wrap
from stagejit.errors import TracingError
from stagejit.interop.jax_primitive import DifferentiableGraph, bind
from stagejit.ir.graph import Graph
from stagejit.ir.types import Type, supported
from stagejit.stages.stage import Options
from stagejit.trace import trace_function
from stagejit.tracing import effects
from stagejit.tracing.records import NeedsEagerError, Result, Traced
from stagejit.trees import unflatten

# JAX's arrays are never written to and have no tape, so it makes no difference that a result is a view or a leaf.
_ACCEPTED = (
    *effects.SIZE_GUARDS,
    *(effects.SharedView, effects.NewLeaf, effects.ReadGrad),
    *(effects.RunsBackward, effects.SameTensors, effects.InnerGradient),
)


def _stand_in(leaf: Type | Static) -> Any:
    """A tensor of ones to trace with, since JAX's tracers have no values. A function that reads one is refused."""
    if isinstance(leaf, Static):
        return leaf.value
    data = np.broadcast_to(np.ones((), supported(leaf.dtype)), leaf.shape)
    return wrap(new_var((data, None))).requires_grad_(leaf.dtype.kind == "f")


def _require_pure(traced: Traced, state: CapturedState) -> None:
    changed, hazard = state.changed(), state.hazard()
    state.restore()
    if checks := traced.effects_of(effects.CheckedValue):
        problem = f"reads a tensor's value in Python at {checks[0].line}; use np.where"
    elif traced.generators:
        problem = "draws random numbers; pass them as an argument"
    elif refused := traced.unaccepted_effect(_ACCEPTED):
        problem = f"{refused.description}; return the new value"
    elif hazard:
        problem = f"isn't, at {hazard}"
    elif changed:
        problem = f"changes {changed[0].path}"
    else:
        return
    raise TracingError(f"to_jax needs a pure function, and this one {problem}")


def _bind_partitioned(graph: DifferentiableGraph, arrays: Sequence[Any]) -> Sequence[Any]:
    """On `Explicit` mesh axes each result must state a sharding: that of an argument with as many rows, or none."""
    sharded = [type for type in map(jax.typeof, arrays) if type.sharding.mesh.explicit_axes]
    if not sharded:
        return bind(graph, arrays)
    rows = {type.shape[:1]: type.sharding.spec[:1] for type in sharded if any(type.sharding.spec[:1])}
    shardings = [NamedSharding(sharded[0].sharding.mesh, P(*rows.get(x.shape[:1], ()))) for x in graph.types]
    return auto_axes(lambda *each: bind(graph, each), out_sharding=shardings)(*arrays)


def _writes(tensor: Tensor) -> tuple[Storage, int] | None:
    """A count that changes with every write, even one that is undone. A tensor keeps it once a view is taken."""
    sharing = tensor._sharing
    return None if sharing is None else (sharing.storage, sharing.storage.version)


@dataclass(eq=False)
class _Layout:
    """How JAX's flat leaves nest into arguments. It is the first argument of the call that is traced."""

    tree: Any


class _ExportedTrace(Replay):
    """A trace whose guards we run, and whose graph JAX runs."""

    def __init__(self, fn: Callable[..., Any], signature: Signature, call: Args) -> None:
        def flat(layout: _Layout, *leaves: Any) -> list[Any]:
            args, kwargs = jax.tree.unflatten(layout.tree, leaves)
            results, self._result_tree = jax.tree.flatten(fn(*args, **kwargs))
            return results

        TOTALS.traces += 1
        try:
            state = CapturedState(fn, call[1:], {})
            traced = trace_function(state.watched(flat), call, {})
        except NeedsEagerError as error:
            raise TracingError(f"to_jax can't trace this function: {error}") from None
        _require_pure(traced, state)
        super().__init__(traced, signature, operands_of(traced, call, {}), Options(nderivs=0, optimize=False), state)
        self._call, self._has_state = call, bool(traced.captured) or state.has_data()
        graph = traced.graph
        results = [
            (graph.inputs if x.is_operand else graph.outputs)[x.position] for x in traced.leaves if type(x) is Result
        ]
        self._graph = DifferentiableGraph.of(Graph(graph.inputs, graph.nodes, tuple(results)))

    def require_preconditions(self, match: Match) -> None:
        if self.traced.preconditions:
            arguments = [x for x in self._call if isinstance(x, Tensor)]
            if reason := self.traced.broken_precondition([*arguments, *match.captured]):
                raise TracingError(f"to_jax can't trace this function: {reason}; compute that input inside it")

    def _check_unchanged(self, tensors: Sequence[Tensor], writes: Sequence[Any]) -> None:
        with intercepting(None), GradMode(True):
            if isinstance(found := self.run(self._call, {}, True), Match):
                self.require_preconditions(found)
        if isinstance(found, Miss):
            reason = found.reason
        elif any(x is not y or _writes(x) != count for x, y, count in zip(found.captured, tensors, writes)):
            reason = "a captured tensor changed"
        else:
            return
        raise TracingError(f"{reason} since JAX traced this function; pass what changes as an argument")

    def apply(self, arrays: Sequence[Any], match: Match) -> Any:
        # Once `jax.jit` has traced this call, it runs the result without calling us again, and perhaps asynchronously.
        # So that program can't fetch the captured state as of each call. It can only check that none has changed.
        is_being_staged = self._has_state and isinstance(jax.lax.optimization_barrier(False), jax.core.Tracer)
        if is_being_staged:
            with intercepting(None):
                writes = [_writes(x.detach()) for x in match.captured]
            io_callback(partial(self._check_unchanged, match.captured, writes), None)
        captured = [jnp.array(narrowed(x)) for x in match.inputs[self.traced.argument_count :]]
        outputs = iter(_bind_partitioned(self._graph, [*arrays, *captured]))
        leaves = [next(outputs) if type(x) is Result else x for x in self.traced.leaves]
        return jax.tree.unflatten(self._result_tree, unflatten(self.traced.tree, iter(leaves)))


def _stand_in_call(_is_x64: bool, tree: Any, *leaves: Type | Static) -> Args:
    """The arguments that stand for all calls with these types. A cache guards the `_Layout` by its identity."""
    return _Layout(tree), *map(_stand_in, leaves)


class _ExportCache(TraceCache):
    """On a miss it traces the function again, and raises unless that is pure. A pickled copy starts empty."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__()
        self._fn, self._stand_in_call = fn, lru_cache(MOST_KEPT)(_stand_in_call)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ExportCache, (self._fn,)

    def _on_miss(self, family: ReplayFamily, signature: Signature, args: Args, kwargs: Kwargs) -> Lookup:
        return family.add(_ExportedTrace(self._fn, signature, args)), False

    def call(self, args: Args, kwargs: Kwargs) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        leaves = _as_arrays(leaves)
        types = [Type(x.dtype, x.shape) if isinstance(x, jax.Array) else Static(static_key(x), x) for x in leaves]
        return self.apply(tree, types, [x for x in leaves if isinstance(x, jax.Array)])

    def apply(self, tree: Any, types: Sequence[Type | Static], arrays: Sequence[Any]) -> Any:
        with intercepting(None), GradMode(True):
            trace, match = self.probe(self._stand_in_call(jax.config.jax_enable_x64, tree, *types), {})
            if isinstance(match, Miss):
                raise TracingError(f"to_jax needs a pure function, and while this one was traced {match.reason}")
            trace.require_preconditions(match)
        return trace.apply(arrays, match)


def _as_arrays(leaves: Sequence[Any]) -> list[Any]:
    """As in NumPy, a Python float takes the dtype of the arrays. Other leaves that aren't arrays are static."""
    if any(isinstance(x, Tensor) for x in leaves):
        raise TypeError("a function from to_jax takes JAX's or NumPy's arrays, not tensors")
    arrays = [as_jax(x) if isinstance(x, np.ndarray | np.number | np.bool_ | float | jax.Array) else x for x in leaves]
    floats = [x for x in arrays if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, np.floating)]
    strong = [x.dtype for x in floats if not x.weak_type]
    weak = {id(x) for x in floats if x.weak_type and strong}
    return [x.astype(np.result_type(*strong)) if id(x) in weak else x for x in arrays]


def exported(fn: Callable[..., Any]) -> Callable[..., Any]:
    cache = _ExportCache(fn)

    @wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return cache.call(args, kwargs)

    return call


# cloudpickle stores an exported function's own bytecode. That of release 0.1.0 refers by name to `_as_arrays`, to the
# two classes below and to `eager.context.tracing`, so they stay for as long as its pickles must load.


class _Slots:
    """Gives the old code a dict for each signature, in which it keeps a `_Trace`."""

    def __init__(self) -> None:
        self.get: Callable[..., dict[str, _Trace]] = lru_cache(MOST_KEPT)(lambda *_key: {})

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slots, ()


class _Trace:
    """Passes the old code's calls on to a cache, which does its own matching."""

    def __init__(self, fn: Callable[..., Any], tree: Any, types: Sequence[Type | Static]) -> None:
        self._apply = partial(_ExportCache(fn).apply, tree, types)

    def match(self) -> None:
        return None

    def __call__(self, arrays: Sequence[Any], _match: None) -> Any:
        return self._apply(arrays)

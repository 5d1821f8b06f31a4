"""`sj.interop.to_jax`: traces a function of tensors, and binds its graph to JAX's arrays."""

from collections.abc import Callable, Sequence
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
from stagejit.closure.captured.state import CapturedState
from stagejit.closure.effects import SIZE_GUARDS, reason_to_run_eagerly, unaccepted_effect
from stagejit.closure.guards import Miss
from stagejit.closure.replay import Match, Replay
from stagejit.closure.signature import Static, static_key
from stagejit.eager.context import GradMode, tracing
from stagejit.eager.handle import Storage
from stagejit.eager.tape import new_var
from stagejit.eager.tensor import Tensor, wrap
from stagejit.errors import TracingError
from stagejit.interop.jax_primitive import Program, bind
from stagejit.ir.graph import Graph
from stagejit.ir.types import Type, supported
from stagejit.stages.stage import Options
from stagejit.trace import trace_function
from stagejit.tracing.records import NeedsEagerError, Result, Traced

_SIGNATURES_KEPT = 64
# JAX's arrays are never written to and have no tape, so it makes no difference that a result is a view or a leaf.
_ACCEPTED = (*SIZE_GUARDS, "views", "new_leaves", "grads_read", "gradients", "runs_backward")


def _stand_in(leaf: Type | Static) -> Any:
    """JAX's tracers have no values, so a function that asks for one is refused."""
    if isinstance(leaf, Static):
        return leaf.value
    data = np.broadcast_to(np.ones((), supported(leaf.dtype)), leaf.shape)
    return wrap(new_var((data, None))).requires_grad_(leaf.dtype.kind == "f")


def _refuse_effects(traced: Traced, state: CapturedState) -> None:
    changed, hazard = state.changed(), state.hazard()
    state.restore()
    if traced.checks:
        problem = f"reads a tensor's value in Python at {traced.checks[0].line}; use np.where"
    elif traced.generators:
        problem = "draws random numbers; pass them as an argument"
    elif effect := unaccepted_effect(traced, _ACCEPTED):
        problem = f"{effect}; return the new value"
    elif hazard:
        problem = f"isn't, at {hazard}"
    elif changed:
        problem = f"changes {changed[0].path}"
    else:
        return
    raise TracingError(f"to_jax needs a pure function, and this one {problem}")


def _bind_partitioned(program: Program, arrays: Sequence[Any]) -> Sequence[Any]:
    """On `Explicit` mesh axes each result must state a sharding: that of an argument with as many rows, or none."""
    sharded = [type for type in map(jax.typeof, arrays) if type.sharding.mesh.explicit_axes]
    if not sharded:
        return bind(program, arrays)
    rows = {type.shape[:1]: type.sharding.spec[:1] for type in sharded if any(type.sharding.spec[:1])}
    shardings = [NamedSharding(sharded[0].sharding.mesh, P(*rows.get(x.shape[:1], ()))) for x in program.types]
    return auto_axes(lambda *each: bind(program, each), out_sharding=shardings)(*arrays)


def _writes(tensor: Tensor) -> tuple[Storage, int] | None:
    """Differs after any write, even one that is undone. Only a tensor that has had a view counts its writes."""
    sharing = tensor._sharing
    return None if sharing is None else (sharing.storage, sharing.storage.version)


class _Trace:
    """The function for one signature and one state of what it captures."""

    def __init__(self, fn: Callable[..., Any], tree: Any, signature: Sequence[Type | Static]) -> None:
        def flat(*leaves: Any) -> list[Any]:
            args, kwargs = jax.tree.unflatten(tree, leaves)
            results, self._tree = jax.tree.flatten(fn(*args, **kwargs))
            return results

        TOTALS.traces += 1
        self._stand_ins = tuple(map(_stand_in, signature))
        try:
            state = CapturedState(fn, self._stand_ins, {})
            self._traced = traced = trace_function(state.watched(flat), self._stand_ins, {})
        except NeedsEagerError as error:
            raise TracingError(f"to_jax can't trace this function: {error}") from None
        _refuse_effects(traced, state)
        self._replay = Replay(traced, self._stand_ins, {}, Options(nderivs=0, optimize=False), state)
        self._has_state = bool(traced.captured) or state.has_data()
        self._argument_count = sum(isinstance(x, Type) for x in signature)
        graph = traced.graph
        results = [
            (graph.inputs if x.is_operand else graph.outputs)[x.position] for x in traced.leaves if type(x) is Result
        ]
        self._program = Program.of(Graph(graph.inputs, graph.nodes, tuple(results)))

    def match(self) -> Match | Miss:
        with tracing(None), GradMode(True):
            found = self._replay.run(self._stand_ins, {}, True)
            if isinstance(found, Match) and self._traced.gradients:
                arguments = [x for x in self._stand_ins if isinstance(x, Tensor)]
                if reason := reason_to_run_eagerly(self._traced, [*arguments, *found.captured]):
                    raise TracingError(f"to_jax can't trace this function: {reason}; compute that input inside it")
            return found

    def _check_unchanged(self, tensors: Sequence[Tensor], writes: Sequence[Any]) -> None:
        if isinstance(found := self.match(), Miss):
            reason = found.reason
        elif any(x is not y or _writes(x) != count for x, y, count in zip(found.captured, tensors, writes)):
            reason = "a captured tensor changed"
        else:
            return
        raise TracingError(f"{reason} since JAX traced this function; pass what changes as an argument")

    def __call__(self, arrays: Sequence[Any], match: Match) -> Any:
        # What `jit` has traced, it runs without calling us again, and perhaps long after the call was made.
        # So the program can't fetch the state of that moment. It can only check that none has changed.
        if self._has_state and isinstance(jax.lax.optimization_barrier(False), jax.core.Tracer):
            with tracing(None):
                writes = [_writes(x.detach()) for x in match.captured]
            io_callback(partial(self._check_unchanged, match.captured, writes), None)
        captured = [jnp.array(narrowed(x)) for x in match.inputs[self._argument_count :]]
        outputs = iter(_bind_partitioned(self._program, [*arrays, *captured]))
        return jax.tree.unflatten(self._tree, [next(outputs) if type(x) is Result else x for x in self._traced.leaves])


def _as_arrays(leaves: Sequence[Any]) -> list[Any]:
    """As in NumPy, a Python float takes the dtype of the arrays. Other leaves that aren't arrays are static."""
    if any(isinstance(x, Tensor) for x in leaves):
        raise TypeError("a function from to_jax takes JAX's or NumPy's arrays, not tensors")
    arrays = [as_jax(x) if isinstance(x, np.ndarray | np.number | np.bool_ | float | jax.Array) else x for x in leaves]
    floats = [x for x in arrays if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, np.floating)]
    strong = [x.dtype for x in floats if not x.weak_type]
    weak = {id(x) for x in floats if x.weak_type and strong}
    return [x.astype(np.result_type(*strong)) if id(x) in weak else x for x in arrays]


class _Slots:
    """For each signature, a place for its latest trace. A pickled copy starts empty."""

    def __init__(self) -> None:
        self.get: Callable[..., dict[str, _Trace]] = lru_cache(_SIGNATURES_KEPT)(lambda *_key: {})

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slots, ()


def exported(fn: Callable[..., Any]) -> Callable[..., Any]:
    slots = _Slots()

    @wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        leaves = _as_arrays(leaves)
        signature = [Type(x.dtype, x.shape) if isinstance(x, jax.Array) else Static(static_key(x), x) for x in leaves]
        slot = slots.get(jax.config.jax_enable_x64, tree, *signature)
        trace = slot.get("trace")
        if trace is None or isinstance(match := trace.match(), Miss):
            with tracing(None), GradMode(True):
                trace = slot["trace"] = _Trace(fn, tree, signature)
            if isinstance(match := trace.match(), Miss):
                raise TracingError(f"to_jax needs a pure function, and while this one was traced {match.reason}")
        return trace([x for x in leaves if isinstance(x, jax.Array)], match)

    return call

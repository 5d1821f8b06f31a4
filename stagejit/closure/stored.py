"""Functions that have stored traces but no Python to run: the results of `sj.trace` and of `sj.load`.

On a cache miss they look for a stored graph that is right for the call, perhaps with other operands requiring grad
than when it was traced, and they raise if there is none.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from stagejit.closure.cache import Args, CachedFunction, Kwargs, Lookup, ReplayFamily, TraceCache
from stagejit.closure.device_arguments import as_tensors
from stagejit.closure.guards import Miss
from stagejit.closure.nested_writer import holds_for_any_gradients, is_dtype, kind_in_this_call
from stagejit.closure.replay import Replay
from stagejit.closure.signature import ArrayKind, Signature
from stagejit.eager.interception import in_compiled_function, intercepting, is_intercepted, is_tracing
from stagejit.ir.graph import GraphBuilder
from stagejit.ir.sizes import Size
from stagejit.ops.arithmetic import stop_gradient
from stagejit.stages.stage import Options
from stagejit.tracing.records import Traced


class StoredTrace(NamedTuple):
    signature: Signature
    traced: Traced

    def can_adapt(self, grad_enabled: bool) -> bool:
        """Whether the graph holds in this grad mode, whichever operands require grad."""
        return holds_for_any_gradients(self.traced) and (self.signature.grad_enabled or not grad_enabled)


def operand_kinds(traced: Traced) -> list[ArrayKind]:
    """The type of each operand and whether it required grad, as traced. All are given as tensors on the host."""
    kinds: dict[int, ArrayKind] = {}
    for each, value in zip(traced.inputs, traced.graph.inputs):
        if each.operand is not None:
            kinds.setdefault(each.operand, ArrayKind(True, value.type, each.requires_grad))
    return [kinds[operand] for operand in range(len(kinds))]


def _without_gradients(traced: Traced) -> Traced:
    builder = GraphBuilder(inputs=traced.graph.inputs)
    builder.nodes += traced.graph.nodes
    return replace(traced, graph=builder.finish([builder(stop_gradient, output) for output in traced.graph.outputs]))


def _has_same_outline(call: Signature, stored: Signature) -> bool:
    """Whether the nesting and the dtypes agree. It saves making a replay whose guards could never pass."""
    return call.tree == stored.tree and all(
        isinstance(now, ArrayKind) and is_dtype(now.type.dtype, then.type.dtype)
        if isinstance(then, ArrayKind)
        else not isinstance(now, ArrayKind)
        for now, then in zip(call.leaves, stored.leaves)
    )


def _generality(replay: Replay) -> int:
    return len(replay.traced.numbers) + sum(isinstance(x, Size) for shape in replay.traced.shapes for x in shape)


class StoredCache(TraceCache):
    """`error(signature, reason)` makes the exception for a call that no trace serves. The reason may be empty."""

    def __init__(
        self, traces: Sequence[StoredTrace], options: Options, error: Callable[[Signature, str], Exception]
    ) -> None:
        super().__init__()
        self.traces, self._options, self._error = traces, options, error
        self._traced_kinds = [operand_kinds(x.traced) for x in traces]
        self._made: list[dict[Any, Replay]] = [{} for _ in traces]

    def replays_of(self, position: int) -> list[Replay]:
        """The replays that have been made from one of the traces."""
        return list(self._made[position].values())

    def find(self, args: Args, kwargs: Kwargs) -> Replay | None:
        return self._search(Signature.of(args, kwargs), args, kwargs)[0]

    def _on_miss(self, family: ReplayFamily, signature: Signature, args: Args, kwargs: Kwargs) -> Lookup:
        replay, reason = self._search(signature, args, kwargs)
        if replay is None:
            raise self._error(signature, reason)
        return family.add(replay), True

    def _search(self, signature: Signature, args: Args, kwargs: Kwargs) -> tuple[Replay | None, str]:
        reason = ""
        for replay in self._candidates(signature):
            if not isinstance(outcome := replay.run(args, kwargs, True), Miss):
                return replay, ""
            reason = reason or outcome.reason
        return None, reason

    def call_nested(self, args: Args, kwargs: Kwargs) -> Any:
        """The result of a call under `vmap` or in a trace, or a `Fallback`."""
        signature, reason = Signature.of(args, kwargs, kind_in_this_call), ""
        replays = list(self._candidates(signature))
        if is_tracing():  # a trace for one size would force the enclosing trace to fix that size too
            replays.sort(key=_generality, reverse=True)
        for replay in replays:
            if not isinstance(outcome := replay.run_nested(args, kwargs), Miss):
                return outcome
            reason = reason or outcome.reason
        raise self._error(signature, reason)

    def _candidates(self, signature: Signature) -> Iterator[Replay]:
        """A replay of each trace that may serve the call. Those that needn't be adapted come first."""
        adaptable = []
        for position, stored in enumerate(self.traces):
            if _has_same_outline(signature, stored.signature):
                kinds = self._kinds_in_call(position, signature)
                if self._is_as_traced(position, kinds, signature.grad_enabled):
                    yield self._replay(position, kinds, signature.grad_enabled)
                else:
                    adaptable.append((position, kinds))
        for position, kinds in adaptable:
            if self.traces[position].can_adapt(signature.grad_enabled):
                yield self._replay(position, kinds, signature.grad_enabled)

    def _kinds_in_call(self, position: int, signature: Signature) -> tuple[ArrayKind, ...]:
        """The operands with their traced types, but otherwise as they are in this call."""
        traced, kinds = self.traces[position].traced, self._traced_kinds[position]
        now: list[Any] = signature.arrays
        for operand, tensor in enumerate(traced.captured, traced.argument_count):
            owner = traced.grad_owners.get(operand)
            now.append(
                kind_in_this_call(tensor) if owner is None else kinds[operand]._replace(device=now[owner].device)
            )
        return tuple(x._replace(type=then.type) for x, then in zip(now, kinds))

    def _is_as_traced(self, position: int, kinds: Sequence[ArrayKind], grad_enabled: bool) -> bool:
        stored = self.traces[position].signature
        # A trace or a `vmap` around the call has turned its own ndarray arguments into tensors.
        tensor_may_be_ndarray = is_intercepted()
        return (
            grad_enabled == stored.grad_enabled
            and all(now.requires_grad == then.requires_grad for now, then in zip(kinds, self._traced_kinds[position]))
            and all(
                now.is_tensor == then.is_tensor or (now.is_tensor and tensor_may_be_ndarray)
                for now, then in zip(kinds, stored.arrays)
            )
        )

    def _replay(self, position: int, kinds: tuple[ArrayKind, ...], grad_enabled: bool) -> Replay:
        made, (signature, traced) = self._made[position], self.traces[position]
        if (kinds, grad_enabled) not in made:
            arrays = iter(kinds)
            leaves = tuple(next(arrays) if isinstance(x, ArrayKind) else x for x in signature.leaves)
            with intercepting(None):  # the graph's symbolic sizes are its own, and not those of an enclosing trace
                made[kinds, grad_enabled] = Replay(
                    traced if grad_enabled == signature.grad_enabled else _without_gradients(traced),
                    signature._replace(leaves=leaves, grad_enabled=grad_enabled),
                    [kind.stand_in() for kind in kinds],
                    self._options,
                )
        return made[kinds, grad_enabled]


class StoredFunction(CachedFunction):
    """In a trace its graph is inlined, which, as for a compiled function, doesn't count as a hit."""

    _cache: StoredCache

    def _call_nested(self, args: Args, kwargs: Kwargs) -> tuple[Any, bool]:
        return self._cache.call_nested(*as_tensors(args, kwargs)), not in_compiled_function()

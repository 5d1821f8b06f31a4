"""Finds the traces of a function that still hold, with the tensors that they would capture now."""

from dataclasses import replace
from typing import Any

from stagejit.closure.compile import CompiledFunction, function_behind
from stagejit.closure.effects import reason_to_run_eagerly
from stagejit.closure.guards import Miss, sameness
from stagejit.closure.replay import Replay
from stagejit.closure.signature import ArrayKind, Static, static_key
from stagejit.closure.snapshot import Trace
from stagejit.closure.source import Source, listed
from stagejit.devices import HOST
from stagejit.eager.handle import read
from stagejit.errors import UnsupportedError
from stagejit.saving.loaded import LoadedFunction
from stagejit.saving.program import Program, SavedTrace, captured_operands, operand_kinds, stand_in
from stagejit.tracing.records import Traced
from stagejit.trees import argument_paths


def collect(fn: Any) -> Program:
    if isinstance(fn, LoadedFunction):
        return fn._program
    method = function_behind(fn)
    function = getattr(method, "__func__", method)
    if isinstance(fn, Trace):
        options, replays, bound = fn._options, fn._replays[:1], 0
    elif isinstance(function, CompiledFunction):
        options, replays, bound = function._options, list(function._cache.replays()), int(function is not method)
    else:
        raise TypeError(f"save takes a compiled function, method or module, or a trace, but got {fn!r}")
    if bound:
        replays = [x for x in replays if _is_bound_to(x, method.__self__)]
    # The cache's order depends on the latest calls.
    replays.sort(key=lambda x: (x.is_general, argument_paths(x.signature.tree), str(x.signature)))
    outcomes = [_as_of_now(replay, bound) for replay in replays]
    if traces := [x for x in outcomes if isinstance(x, SavedTrace)]:
        return Program(options, traces)
    reasons = [x.reason for x in outcomes if isinstance(x, Miss)]
    why = f" that still holds, since {reasons[0]}" if reasons else ""
    name = getattr(function, "__name__", "the trace")
    raise ValueError(f"can't save {name}: it has no trace{why}. Call it first, with each signature that you need.")


def _is_bound_to(replay: Replay, instance: Any) -> bool:
    tree, leaves = replay.signature.tree, replay.signature.leaves
    assert tree and tree.children[0]
    return tree.children[0].children[:1] == (None,) and leaves[0] == Static(static_key(instance), instance)


def _as_of_now(replay: Replay, bound: int) -> SavedTrace | Miss:
    source = Source("captured", "")
    found = replay.state.guard(source) if replay.state else {}
    source.line(f"return {listed([found[x][0] if x in found else source.constant(x) for x in replay.traced.captured])}")
    if isinstance(captured := source.build()(), Miss):
        return captured
    if replay.state and any(ArrayKind.of(key) in replay.signature.leaves for key in replay.state.keys):
        raise UnsupportedError(
            "can't save a function whose argument may be a key of a dict or a set that it reads, "
            "since a file can't hold a tensor's identity. Pass the dict's value as an argument."
        )
    traced = replace(replay.traced, captured=captured)
    kinds = operand_kinds(traced)
    for position, tensor, is_grad in captured_operands(traced):
        if not is_grad and ArrayKind.of(tensor)._replace(device=HOST) != kinds[position]:
            return Miss(f"a captured tensor is no longer {kinds[position]}")
    return _lost_relation(traced, replay.sameness) or SavedTrace(replay.signature, traced, replay.sameness, bound)


def _lost_relation(traced: Traced, traced_sameness: list[int] | None) -> Miss | None:
    """A file holds the captured tensors as separate leaves, so the guards on how they are related must hold now."""
    kinds = operand_kinds(traced)
    first = len(kinds) - len(traced.captured)
    if traced_sameness:
        then = [group if kind.requires_grad else None for group, kind in zip(traced_sameness, kinds)][first:]
        if sameness(then) != sameness([read(x).edge for x in traced.captured]):
            return Miss("the captured tensors that are the same tensor changed, which an inner sj.grad can see")
    if reason := reason_to_run_eagerly(traced, [*map(stand_in, kinds[:first]), *traced.captured]):
        raise UnsupportedError(
            f"can't save a function that runs eagerly, because {reason}. "
            "A file keeps no history or view of a captured tensor: compute it inside the function."
        )
    return None

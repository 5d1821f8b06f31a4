"""Finds the traces of a function that still hold, with the tensors that they would capture now."""

from dataclasses import replace
from typing import Any

from stagejit.closure.captured.state import CapturedState
from stagejit.closure.compile import CompiledFunction, function_behind
from stagejit.closure.guards import Miss
from stagejit.closure.replay import Replay
from stagejit.closure.signature import ArrayKind, Static, static_key
from stagejit.closure.snapshot import Trace
from stagejit.closure.stored import operand_kinds
from stagejit.devices import HOST
from stagejit.eager.handle import read
from stagejit.errors import UnsupportedError
from stagejit.saving.contents import FileContents, SavedTrace, own_tensors
from stagejit.saving.loaded import LoadedFunction
from stagejit.source import Source, listed
from stagejit.tracing.effects import SameTensors, Update, sameness
from stagejit.tracing.records import Traced
from stagejit.trees import argument_paths


def collect(fn: Any) -> FileContents:
    if isinstance(fn, LoadedFunction):
        return fn._contents
    method = function_behind(fn)
    function = getattr(method, "__func__", method)
    if isinstance(fn, Trace):
        outcomes = [_as_of_now(SavedTrace(*fn._stored), None)]
    elif isinstance(function, CompiledFunction):
        bound = int(function is not method)
        replays = [x for x in function._cache.replays() if not bound or _is_bound_to(x, method.__self__)]
        # The cache's own order depends on the latest calls, and the file's bytes must not.
        replays.sort(key=lambda x: (x.is_general, argument_paths(x.signature.tree), str(x.signature)))
        outcomes = [_as_of_now(SavedTrace(x.signature, x.traced, bound), x.state) for x in replays]
    else:
        raise TypeError(f"save takes a compiled function, method or module, or a trace, but got {fn!r}")
    if traces := [x for x in outcomes if isinstance(x, SavedTrace)]:
        return FileContents(function._options, traces)
    reasons = [x.reason for x in outcomes if isinstance(x, Miss)]
    why = f" that still holds, since {reasons[0]}" if reasons else ""
    name = getattr(function, "__name__", "the trace")
    raise ValueError(f"can't save {name}: it has no trace{why}. Call it first, with each signature that you need.")


def _is_bound_to(replay: Replay, instance: Any) -> bool:
    tree, leaves = replay.signature.tree, replay.signature.leaves
    assert tree and tree.children[0]
    return tree.children[0].children[:1] == (None,) and leaves[0] == Static(static_key(instance), instance)


def _as_of_now(saved: SavedTrace, state: CapturedState | None) -> SavedTrace | Miss:
    """Runs the guards on captured state, which a file doesn't keep, and takes the tensors that they fetch."""
    source = Source("captured", "")
    found = state.guard(source) if state else {}
    source.line(f"return {listed([found[x][0] if x in found else source.constant(x) for x in saved.traced.captured])}")
    if isinstance(captured := source.build()(), Miss):
        return captured
    if state and any(ArrayKind.of(key) in saved.signature.leaves for key in state.keys):
        raise UnsupportedError(
            "can't save a function whose argument may be a key of a dict or a set that it reads, "
            "since a file can't hold a tensor's identity. Pass the dict's value as an argument."
        )
    traced = replace(saved.traced, captured=captured)
    kinds = operand_kinds(traced)
    for operand, tensor in own_tensors(traced).items():
        if ArrayKind.of(tensor)._replace(device=HOST) != kinds[operand]:
            return Miss(f"a captured tensor is no longer {kinds[operand]}")
    return _check_relations(traced) or saved._replace(traced=traced)


def _check_relations(traced: Traced) -> Miss | None:
    """A file holds the captured tensors as separate leaves, so how they are related can be checked only now."""
    kinds, first = operand_kinds(traced), traced.argument_count
    for effect in traced.effects_of(SameTensors):
        then = [group if kind.requires_grad else None for group, kind in zip(effect.groups, kinds)][first:]
        if sameness(then) != sameness([read(x).edge for x in traced.captured]):
            return Miss("the captured tensors that are the same tensor changed, which an inner sj.grad can see")
    # Fresh leaves stand in for the arguments. Whether an argument may be written to is checked on each call.
    effects = tuple(x for x in traced.effects if not (type(x) is Update and x.operand < first))
    operands = [*(kind.stand_in() for kind in kinds[:first]), *traced.captured]
    if reason := replace(traced, effects=effects).broken_precondition(operands):
        raise UnsupportedError(
            f"can't save a function that runs eagerly, because {reason}. "
            "A file keeps no history or view of a captured tensor: compute it inside the function."
        )
    return None

"""The function that `sj.load` gives."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from stagejit.closure.guards import Miss
from stagejit.closure.listing import Listing, ran_stages, stage_listing
from stagejit.closure.ndarray_results import as_ndarrays
from stagejit.closure.replay import Fallback, Replay
from stagejit.closure.signature import ArrayKind, Signature
from stagejit.closure.snapshot import is_adaptable, without_gradients
from stagejit.eager.context import TRACER, GradMode
from stagejit.eager.dynamic import Formula
from stagejit.eager.tensor import Tensor
from stagejit.errors import TracingError
from stagejit.ir.sizes import symbol, symbols_in
from stagejit.saving.graphs import check_at_sizes
from stagejit.saving.nesting import NamedTuples, with_classes
from stagejit.saving.program import Program, SavedTrace, captured_operands, operand_kinds, stand_in
from stagejit.tracing.records import Assumption, Traced
from stagejit.trees import flatten, unflatten

_SIZES_REMEMBERED = 4096
_RECENT_REPLAYS = 4


def _with_size_check(traced: Traced) -> Traced:
    """As the last assumption, the check runs after the guards and before any native code."""
    if not (symbols := symbols_in(traced.shapes)):
        return traced

    @lru_cache(_SIZES_REMEMBERED)
    def is_valid(*sizes: int) -> bool:
        check_at_sizes(traced.graph, sizes)
        return True

    check = Assumption(Formula(is_valid, tuple(map(symbol, sorted(symbols)))), True, "")
    return replace(traced, assumptions=(*traced.assumptions, check))


def _flags(signature: Signature, traced: Traced) -> tuple[Any, ...]:
    """All that a graph can be adapted to."""
    arrays = tuple((x.is_tensor, x.requires_grad) for x in signature.leaves if isinstance(x, ArrayKind))
    return arrays, tuple(x.requires_grad for x in traced.captured), signature.grad_enabled


def _traced_flags(saved: SavedTrace) -> tuple[Any, ...]:
    arrays, _, grad_enabled = _flags(saved.signature, saved.traced)
    return arrays, tuple(x.requires_grad for x in operand_kinds(saved.traced)[len(arrays) :]), grad_enabled


def _outline(signature: Signature) -> tuple[Any, ...]:
    return signature.tree, [x.type.dtype.name if isinstance(x, ArrayKind) else None for x in signature.leaves]


def _example_call(saved: SavedTrace, signature: Signature) -> Any:
    """Arguments as they were traced, but with the classes and the gradients of those in `signature`."""
    operands: list[Any] = [
        stand_in(now._replace(type=then.type))
        for then, now in zip(saved.signature.leaves, signature.leaves)
        if isinstance(then, ArrayKind) and isinstance(now, ArrayKind)
    ]
    operands += saved.traced.captured
    if saved.sameness:
        kinds, last = operand_kinds(saved.traced), dict(zip(saved.sameness, operands))
        shared = [x.requires_grad and x == kinds[first] for x, first in zip(kinds, saved.sameness)]
        operands = [last[first] if flag else x for x, first, flag in zip(operands, saved.sameness, shared)]
    arrays = iter(operands)
    leaves = [next(arrays) if isinstance(x, ArrayKind) else x.value for x in saved.signature.leaves]
    return unflatten(signature.tree, iter(leaves))


def _describe(saved: SavedTrace) -> str:
    types = iter(operand_kinds(saved.traced))
    leaves = [
        str(x._replace(type=next(types).type))
        if isinstance(x, ArrayKind)
        else f"any {type(x.value).__name__}"
        if position in saved.traced.numbers
        else str(x)
        for position, x in enumerate(saved.signature.leaves)
    ]
    return f"({', '.join(leaves)}){'' if saved.signature.grad_enabled else ' under no_grad'}"


class LoadedFunction:
    """Replays saved traces. It has no source, so it can neither trace nor run eagerly."""

    misses = 0

    def __init__(self, program: Program, tensors: list[Tensor], classes: NamedTuples) -> None:
        self.hits = 0
        self._program, self._classes = program, classes
        used = {x for t in program.traces for _, x, is_grad in captured_operands(t.traced) if not is_grad}
        self._captured = tuple(x for x in tensors if x in used)
        self._checked = [_with_size_check(saved.traced) for saved in program.traces]
        self._replays: dict[tuple[int, Any], Replay] = {}
        self._recent: tuple[Replay, ...] = ()

    @property
    def captured(self) -> tuple[Tensor, ...]:
        """This function's own copies of the tensors that were captured, in order of first use."""
        return self._captured

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if TRACER.get() is not None:
            raise TracingError("a loaded function can't be called inside a compiled function or under vmap")
        args, kwargs = self._with_own_classes(args, kwargs)
        for replay in self._recent:
            if type(result := replay.run(args, kwargs, False)) is not Miss:
                break
        else:
            replay, result = self._serve(args, kwargs, probe=False)
            self._recent = (replay, *self._recent[: _RECENT_REPLAYS - 1])
        if type(result) is Fallback:
            raise ValueError(f"the loaded function can't serve this call: {result.reason}")
        self.hits += 1
        return as_ndarrays(result, args, kwargs) if self._program.options.ndarrays else result

    def _with_own_classes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._classes:
            return args, kwargs
        leaves, tree = flatten((args, kwargs))
        return unflatten(with_classes(tree, self._classes), iter(leaves))

    def _candidates(self, signature: Signature) -> Iterator[Replay]:
        """Traces with the call's own choice of gradients come before those that must be adapted."""
        fitting = [x for x in enumerate(self._program.traces) if _outline(x[1].signature) == _outline(signature)]
        devices = tuple(x.device for x in signature.leaves if isinstance(x, ArrayKind))
        for adapting in (False, True):
            for position, saved in fitting:
                flags = _flags(signature, saved.traced)
                if (flags != _traced_flags(saved)) != adapting:
                    continue
                if adapting and not is_adaptable(saved.traced, saved.signature.grad_enabled):
                    continue
                key = position, (flags, devices)
                if key not in self._replays:
                    traced = self._checked[position]
                    if signature.grad_enabled != saved.signature.grad_enabled:
                        traced = without_gradients(traced)
                    with GradMode(True):
                        args, kwargs = _example_call(saved, signature)
                    self._replays[key] = Replay(traced, args, kwargs, self._program.options)
                yield self._replays[key]

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any], probe: bool) -> tuple[Replay | None, Any]:
        reason = ""
        for replay in self._candidates(Signature.of(args, kwargs)):
            if not isinstance(result := replay.run(args, kwargs, probe), Miss):
                return replay, result
            reason = reason or result.reason
        return None, reason

    def _serve(self, args: tuple[Any, ...], kwargs: dict[str, Any], probe: bool) -> tuple[Replay, Any]:
        replay, outcome = self._find(args, kwargs, probe)
        if replay is None:
            saved = "; ".join(dict.fromkeys(map(_describe, self._program.traces)))
            raise ValueError(
                f"the loaded function has no trace for {Signature.of(args, kwargs)}{outcome and f': {outcome}'}. "
                f"It has traces for {saved}. Make this call on the original, and save it again."
            )
        return replay, outcome

    def has_trace_for(self, /, *args: Any, **kwargs: Any) -> bool:
        """Whether a saved trace serves these arguments."""
        args, kwargs = self._with_own_classes(args, kwargs)
        return self._find(args, kwargs, probe=True)[0] is not None

    def graph_for(self, /, *args: Any, **kwargs: Any) -> str:
        """The listing of the full stages up to `nderivs`, or to stage 1 where that is None."""
        args, kwargs = self._with_own_classes(args, kwargs)
        return stage_listing(self._serve(args, kwargs, probe=True)[0], lowered=True)

    def jit_debug_info(self) -> str:
        """The counters, each saved signature, and the stage variants that have run."""
        backend = self._program.options.backend or "cpu"
        lines = [f"hits: {self.hits}", f"misses: {self.misses}", f"backend: {backend}"]
        for position, saved in enumerate(self._program.traces):
            replays = [replay for (at, _), replay in list(self._replays.items()) if at == position]
            lines += [f"signature {_describe(saved)}", *(f"  {line}" for x in replays for line in ran_stages(x))]
        return Listing("\n".join(lines))

    def __repr__(self) -> str:
        return f"<loaded function with {len(self._program.traces)} trace(s)>"

"""The function that `sj.load` gives."""

import io
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from stagejit.closure.cache import Args, Kwargs
from stagejit.closure.listing import Listing, ran_stages, stage_listing
from stagejit.closure.replay import Replay
from stagejit.closure.signature import ArrayKind, Signature
from stagejit.closure.stored import StoredCache, StoredFunction, StoredTrace, operand_kinds
from stagejit.eager.dynamic import Formula
from stagejit.eager.tensor import Tensor
from stagejit.ir.sizes import symbol, symbols_in
from stagejit.saving.container import pack, unpack
from stagejit.saving.contents import FileContents, SavedTrace, SizeCheck, own_tensors
from stagejit.saving.nesting import NamedTuples, with_classes
from stagejit.saving.reader import read_contents
from stagejit.saving.writer import write_contents
from stagejit.tracing.effects import Computation, SameTensors, sameness
from stagejit.tracing.records import Traced
from stagejit.trees import flatten, unflatten


def _with_size_check(traced: Traced) -> Traced:
    """The check is the last computation on sizes, so it runs after the assumptions and before any native code."""
    if not (symbols := symbols_in(traced.shapes)):
        return traced
    return traced.with_effects(Computation(Formula(SizeCheck(traced.graph), tuple(map(symbol, sorted(symbols))))))


def _with_separate_leaves(traced: Traced) -> Traced:
    """Each captured tensor is loaded as a leaf of its own, even if two had one place on the tape when traced."""
    kinds = operand_kinds(traced)

    def separated(groups: list[int]) -> SameTensors:
        last = {group: operand for operand, group in enumerate(groups)}
        places = [last[group] if operand < traced.argument_count else operand for operand, group in enumerate(groups)]
        return SameTensors(sameness([place if kind.requires_grad else None for place, kind in zip(places, kinds)]))

    return replace(traced, effects=tuple(separated(x.groups) if type(x) is SameTensors else x for x in traced.effects))


def _describe(saved: SavedTrace) -> str:
    """The signature, with its symbolic sizes and run-time numbers."""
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


def _no_trace_error(traces: Sequence[SavedTrace], signature: Signature, reason: str) -> ValueError:
    saved = "; ".join(dict.fromkeys(map(_describe, traces)))
    return ValueError(
        f"the loaded function has no trace for {signature}{reason and f': {reason}'}. "
        f"It has traces for {saved}. Make this call on the original, and save it again."
    )


class LoadedFunction(StoredFunction):
    """Replays saved traces. It has no source, so it can neither trace nor run eagerly."""

    misses = 0

    def __init__(self, contents: FileContents, tensors: Sequence[Tensor], classes: NamedTuples) -> None:
        self._contents, self._options, self._classes = contents, contents.options, classes
        used = {tensor for saved in contents.traces for tensor in own_tensors(saved.traced).values()}
        self._captured = tuple(x for x in tensors if x in used)
        stored = [StoredTrace(x.signature, _with_size_check(_with_separate_leaves(x.traced))) for x in contents.traces]
        self._cache = StoredCache(stored, contents.options, partial(_no_trace_error, contents.traces))

    @property
    def captured(self) -> tuple[Tensor, ...]:
        """This function's own copies of the tensors that were captured, in order of first use."""
        return self._captured

    def _with_own_classes(self, args: Args, kwargs: Kwargs) -> Any:
        """A file knows a named tuple only by its name and fields, so the caller's become the file's own classes."""
        leaves, tree = flatten((args, kwargs))
        return unflatten(with_classes(tree, self._classes), iter(leaves))

    def _call_after_lookup(self, args: Args, kwargs: Kwargs) -> tuple[Any, bool]:
        if self._classes:
            leaves, tree = flatten((args, kwargs))
            if (own := with_classes(tree, self._classes)) != tree:
                args, kwargs = unflatten(own, iter(leaves))
                return self(*args, **kwargs), False  # that inner call counts the hit
        return super()._call_after_lookup(args, kwargs)

    def _call_nested(self, args: Args, kwargs: Kwargs) -> tuple[Any, bool]:
        return super()._call_nested(*self._with_own_classes(args, kwargs))

    def _fall_back(self, reason: str, args: Args, kwargs: Kwargs) -> NoReturn:
        raise ValueError(f"the loaded function can't serve this call: {reason}")

    def has_trace_for(self, /, *args: Any, **kwargs: Any) -> bool:
        """Whether a saved trace serves these arguments."""
        return self._has_trace_for(*self._with_own_classes(args, kwargs))

    def graph_for(self, /, *args: Any, **kwargs: Any) -> str:
        """The listing of the full stages up to `nderivs`, or to stage 1 where that is None."""
        replay, _ = self._replay_for(*self._with_own_classes(args, kwargs))
        assert isinstance(replay, Replay)
        return stage_listing(replay, lowered=True)

    def jit_debug_info(self) -> str:
        """The counters, each saved signature, and the stage variants that have run."""
        lines = [f"hits: {self.hits}", f"misses: {self.misses}", f"backend: {self._options.backend or 'cpu'}"]
        for position, saved in enumerate(self._contents.traces):
            ran = [line for replay in self._cache.replays_of(position) for line in ran_stages(replay)]
            lines += [f"signature {_describe(saved)}", *(f"  {line}" for line in ran)]
        return Listing("\n".join(lines))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles and copies as a file. The tensors go beside it, so an optimiser in the same pickle shares them."""
        by_trace = [saved.traced.captured for saved in self._contents.traces]
        return _with_tensors, (pack(*write_contents(self._contents)), by_trace, self._captured)

    def __repr__(self) -> str:
        return f"<loaded function with {len(self._contents.traces)} trace(s)>"


def _with_tensors(file: bytes, by_trace: Sequence[tuple[Tensor, ...]], captured: Sequence[Tensor]) -> LoadedFunction:
    """Loads the file, with the given tensors in place of those that each of its traces captures."""
    contents, _, classes = read_contents(*unpack(io.BytesIO(file), len(file)), None)
    traces = [x._replace(traced=replace(x.traced, captured=own)) for x, own in zip(contents.traces, by_trace)]
    return LoadedFunction(contents._replace(traces=traces), captured, classes)

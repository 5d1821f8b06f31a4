"""The function that `stagejit.torch.compile` returns. It replays a call, records it, or runs it eagerly."""

from __future__ import annotations

import threading
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import update_wrapper
from types import MethodType
from typing import Any

import torch

from stagejit.backends.counters import TOTALS
from stagejit.closure.cache import MOST_KEPT
from stagejit.closure.compile import is_importable
from stagejit.closure.guards import Miss
from stagejit.closure.listing import Listing
from stagejit.closure.profile import Profile
from stagejit.eager.interception import INTERCEPTOR
from stagejit.environment import is_switched_on
from stagejit.errors import TracingError
from stagejit.interop.torch.fallback import reason_of
from stagejit.interop.torch.step import reports
from stagejit.interop.torch.step.cache import Entry, Family, Kin, signature_of, without_sizes
from stagejit.interop.torch.step.events import checked_at
from stagejit.interop.torch.step.guards import active_mode
from stagejit.interop.torch.step.planning import Plan
from stagejit.interop.torch.step.recorder import Recorder, users_line
from stagejit.interop.torch.step.rehearsal import rehearse
from stagejit.interop.torch.step.replay import SIZE_FROM_DATA_CHANGED, Undo
from stagejit.interop.torch.step.tracing import Trace, Tracing
from stagejit.interop.torch.threads import follow_thread_count
from stagejit.trees import flatten

# How many times a step may be recorded, for one signature and in all. It earns one more for every so many hits.
_TRACES_PER_SIGNATURE, _TRACES_IN_ALL, _HITS_PER_TRACE = 8, 24, 100
# A step's first calls may fill caches and create state, so this many refusals in a row are forgiven.
_EARLY_REFUSALS = 2
_FAILED_REHEARSALS = 2  # one may fail by chance, as when two unrelated sizes are equal
_RECORDING = threading.Lock()  # Python's hook for watching calls serves one recording at a time


class CompiledStep:
    """Records its function once for each signature and state, and replays it as native code after that."""

    __wrapped__: Callable[..., Any]
    _verified_by = "stagejit.interop.torch.step.subject:StepSubject"

    def __init__(self, fn: Callable[..., Any]) -> None:
        update_wrapper(self, fn, updated=())
        self.hits = 0  # how many calls were replayed
        self.misses = 0  # how many calls were recorded
        self._families: dict[Any, Family] = {}
        self._kin: dict[Any, Kin] = {}
        self._fixed_sizes: list[str] = []  # the reason for each rehearsal that failed
        self._strangers: dict[int, torch.Tensor] = {}
        self._retraces: deque[str] = deque(maxlen=MOST_KEPT)
        self._fallbacks: Counter[str] = Counter()
        self._has_warned = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_switched_on("STAGEJIT_DISABLE"):
            self._fallbacks["disabled by STAGEJIT_DISABLE"] += 1
            return self.__wrapped__(*args, **kwargs)
        if mode := active_mode() or (INTERCEPTOR.get() and "one of stagejit's own transforms"):
            if _RECORDING.locked():  # another compiled step is calling this one, and records it as part of itself
                return self.__wrapped__(*args, **kwargs)
            return self._eagerly(f"it is called under {mode}", args, kwargs)
        leaves, tree = flatten((args, kwargs))
        signature = signature_of(leaves, tree)
        family = self._families.get(signature) or Family(self._kin.get(without_sizes(signature)) or Kin())
        result = self._replay(family.entries, leaves, args, kwargs)
        if type(result) is Miss:
            kin = family.kin
            general = self._replay(kin.entries, leaves, args, kwargs)
            has_new_sizes = not family.traces or result.reason.endswith(SIZE_FROM_DATA_CHANGED)
            if type(general) is Miss and has_new_sizes and self._generalise(kin, leaves, args, kwargs):
                general = self._replay(kin.entries[:1], leaves, args, kwargs, is_hit=False)
            if type(general) is not Miss:
                result = general
                # These would run up to the size that they can't serve, on nearly every call.
                family.entries = [x for x in family.entries if not x.has_sizes_from_data]
        if type(result) is Miss:
            return self._on_miss(signature, family, result.reason, args, kwargs)
        family.kin.early_refusals = 0
        return result

    def _replay(self, entries: list[Entry], leaves: list[Any], args: Any, kwargs: Any, is_hit: bool = True) -> Any:
        """The call's result if one of these entries serves it, and otherwise a `Miss`."""
        result = Miss("the sizes, the types or the values of the arguments changed" if self._families else "")
        for entry in entries:
            if type(found := entry.externals(leaves)) is Miss:
                result = result if result.reason.endswith(SIZE_FROM_DATA_CHANGED) else found
                continue
            if entry.replay is None:
                return self._eagerly(str(entry.failure), args, kwargs)
            undo, failure = Undo(), None
            try:
                follow_thread_count()
                result = entry.replay(*found, undo)
            except Exception as error:  # as for an index out of range, which PyTorch should report itself
                if not undo.is_possible:
                    raise
                failure = f"the compiled code raised {reason_of(error)}"
            if not failure and type(result) is not Miss:
                self.hits += is_hit
                return result
            if not undo.is_possible:
                raise RuntimeError(f"the compiled step stopped after its updates had begun: {result.reason}")
            undo.restore()
            if failure:
                self._fallbacks[failure] += 1
                return self.__wrapped__(*args, **kwargs)
        return result

    def _generalise(self, kin: Kin, leaves: list[Any], args: Any, kwargs: Any) -> bool:
        """Tries to add a trace like an earlier call's, in which each size that has varied is symbolic."""
        if kin.failures >= _FAILED_REHEARSALS or len(kin.entries) >= _TRACES_PER_SIGNATURE:
            return False
        earlier = next((x for x in kin.guides if x.check_state() is None), None)
        if earlier is None:
            return False
        guide = earlier.guide
        varying = kin.varying_axes(guide.shapes, leaves)
        pairs = [x for at, shape in guide.shapes.items() for x in zip(shape, leaves[at].shape)]
        if any(old != new and min(old, new) < 2 for old, new in pairs) or not _RECORDING.acquire(blocking=False):
            return False
        kin.guides = [x for x in kin.guides if x is not earlier]
        try:
            outcome = rehearse(self.__wrapped__, (args, kwargs), guide, varying, self._strangers)
        finally:
            _RECORDING.release()
        entry = None if isinstance(outcome, str) else Entry(outcome)
        if entry is None or entry.replay is None:
            kin.failures += 1
            self._fixed_sizes.append(f"each set of sizes needs its own trace: {entry.failure if entry else outcome}")
            return False
        self._fixed_sizes.clear()
        kin.varying |= {(at, axis) for at, axes in varying.items() for axis, varies in enumerate(axes) if varies}
        kin.entries = [entry, *kin.entries]
        self.misses += 1
        TOTALS.traces += 1
        self._retraces.append("some sizes changed, and those are now symbolic")
        return True

    def _on_miss(self, signature: Any, family: Family, reason: str, args: Any, kwargs: Any) -> Any:
        kin = family.kin
        shared = kin.refusals if len(kin.refusals) > _EARLY_REFUSALS else []  # then the sizes are hardly the cause
        for refusal in [*family.refusals, *shared]:
            if refusal.check_state() is None:
                return self._eagerly(refusal.reason, args, kwargs)
        earned = self.hits // _HITS_PER_TRACE
        if family.traces >= _TRACES_PER_SIGNATURE + earned or self.misses >= _TRACES_IN_ALL + earned:
            # A trace that checks values has to run before it can miss, which would slow every eager call.
            family.entries = [x for x in family.entries if not any(map(checked_at, x.trace.recording.events))]
            cause = (self._fixed_sizes if self._fixed_sizes and not family.traces else self._retraces)[-1]
            return self._eagerly(f"it keeps being retraced: {cause}", args, kwargs)
        if not _RECORDING.acquire(blocking=False):
            self._fallbacks["another thread was recording a step"] += 1
            return self.__wrapped__(*args, **kwargs)
        try:
            result, outcome = Tracing(self.__wrapped__, args, kwargs, self._strangers, Recorder()).run()
        finally:
            _RECORDING.release()
        self._families[signature], self._kin[without_sizes(signature)] = family, kin
        self._retraces.extend([reason] if reason and (family.entries or not family.traces) else [])
        self.misses, family.traces = self.misses + 1, family.traces + 1
        TOTALS.traces += 1
        if isinstance(outcome, Trace):
            family.entries = [Entry(outcome), *family.entries][:MOST_KEPT]
            kin.guides, kin.early_refusals = [outcome, *kin.guides][:_TRACES_PER_SIGNATURE], 0
        elif outcome.may_be_initialising and kin.early_refusals < _EARLY_REFUSALS:
            kin.early_refusals += 1
            self._retraces.append(outcome.reason)
        else:
            family.refusals.append(outcome)
            kin.refusals.append(outcome)
            self._retraces.append(outcome.reason)
            self._note_fallback(outcome.reason)
        return result

    def _note_fallback(self, reason: str) -> None:
        self._fallbacks[reason] += 1
        if not self._has_warned:
            self._has_warned = True
            name = getattr(self.__wrapped__, "__name__", "the step")
            warnings.warn(f"{users_line()}: {name} runs eagerly: {reason}", RuntimeWarning, 1)

    def _eagerly(self, reason: str, args: Any, kwargs: Any) -> Any:
        self._note_fallback(reason)
        return self.__wrapped__(*args, **kwargs)

    def entries(self) -> Iterator[Entry]:
        families: list[Family | Kin] = [*self._families.values(), *self._kin.values()]
        for family in families:
            yield from family.entries

    def _plan_for(self, args: Any, kwargs: Any) -> Plan:
        leaves, tree = flatten((args, kwargs))
        signature = signature_of(leaves, tree)
        families = self._families.get(signature), self._kin.get(without_sizes(signature))
        for entry in [entry for family in families if family for entry in family.entries]:
            if type(entry.externals(leaves)) is not Miss and entry.replay is not None:
                return entry.plan
        raise TracingError("this call has no trace. Recording one runs the step, so call the step first")

    def graph_for(self, /, *args: Any, **kwargs: Any) -> str:
        """The listing of what a call with these arguments would run. It needs an earlier call, and changes nothing."""
        return reports.listing(self._plan_for(args, kwargs))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time, FLOPs and bytes for each kernel of the compiled parts that `graph_for` lists. It changes nothing."""
        return reports.profile(self._plan_for(args, kwargs))

    def jit_debug_info(self) -> str:
        """The counters, the share of each trace that is compiled, the reason for each retrace, and every fallback."""
        lines = [f"hits: {self.hits}", f"misses: {self.misses}"]
        for number, entry in enumerate(self.entries()):
            summary = reports.summary(entry.plan) if entry.replay else [entry.failure]
            lines += [f"trace {number}", *(f"  {line}" for line in summary)]
        lines += [f"retrace: {reason}" for reason in self._retraces]
        lines += dict.fromkeys(self._fixed_sizes)
        lines += [f"fallback to eager, {count} call(s): {reason}" for reason, count in self._fallbacks.items()]
        return Listing("\n".join(lines))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles by name where pickle would find it again. Any other copy starts with no traces."""
        return self.__wrapped__.__qualname__ if is_importable(self) else (CompiledStep, (self.__wrapped__,))

    def __repr__(self) -> str:
        return f"<compiled {self.__wrapped__!r}>"

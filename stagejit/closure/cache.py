"""A compiled function's traces. It generalises what keeps changing, is bounded, and never retraces without end."""

import warnings
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stagejit.backends.counters import TOTALS
from stagejit.closure.captured.hazards import UnguardableError
from stagejit.closure.captured.state import CapturedState
from stagejit.closure.captured.watching import CannotWatchError
from stagejit.closure.guards import Miss
from stagejit.closure.replay import Fallback, Replay
from stagejit.closure.signature import Signature
from stagejit.closure.slow_calls import DERIVING, TRACING, CompileClock
from stagejit.eager.tensor import Tensor
from stagejit.errors import user_line
from stagejit.locks import Lock
from stagejit.stages.stage import Options
from stagejit.trace import MustNotVaryError, trace_function
from stagejit.tracing.records import NeedsEagerError, Place, Traced
from stagejit.trees import flatten

_MOST_KEPT = 64  # families, and traces in one family
_RECENT_TRACES = 4
_VALUES_BEFORE_A_NUMBER_VARIES = 3  # two are as likely to be a flag or an exponent
# How many traces are free, for one signature and in all. More are earned by hits, and slowly by eager calls.
_TRACES_PER_SIGNATURE, _TRACES_IN_ALL = 8, 100
_HITS_PER_TRACE, _EAGER_CALLS_BEFORE_A_TRACE = 100, 1000


class _Refusal(NamedTuple):
    """A path through the function that depends on something unguardable. Its other paths may still compile."""

    sizes_and_numbers: Any
    check_state: Callable[[], Miss | None]
    fallback: Fallback


@dataclass
class _Family:
    """The traces of calls that differ only in sizes, numbers, captured state or the paths that they take."""

    replays: list[Replay] = field(default_factory=list)
    seen: dict[Place, set[Any]] = field(default_factory=dict)
    fixed: set[Place] = field(default_factory=set)  # the function needs these as plain numbers
    traces: Counter[Any] = field(default_factory=Counter)
    unreplayable: str | None = None  # why the last trace could not be kept
    eager_only: Fallback | None = None
    refusals: list[_Refusal] = field(default_factory=list)

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Replay | None:
        replays = sorted(self.replays, key=_specific_first)
        return next((x for x in replays if not isinstance(x.run(args, kwargs, True), Miss)), None)

    def varying(self, signature: Signature) -> set[Place]:
        varying = set()
        for place, value in signature.places():
            seen = self.seen.setdefault(place, set())
            enough = _VALUES_BEFORE_A_NUMBER_VARIES if place.axis is None else 2
            if len(seen) < enough:
                seen.add(value)
            if len(seen) == enough and place not in self.fixed:
                varying.add(place)
        # A failed attempt would repeat the changes that such a function makes to its state.
        return set() if self.unreplayable else varying


def _specific_first(replay: Replay) -> bool:
    return replay.is_general


class TraceCache:
    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        self._fn, self._options = fn, options
        self._families: OrderedDict[Any, _Family] = OrderedDict()
        self._lock = Lock()
        self._latest: Signature | None = None
        self._eager_calls = 0
        self._has_warned = False
        self._name = getattr(fn, "__name__", "the function")
        self._clock = CompileClock(self._name)
        self._used: tuple[Replay, ...] = ()
        self.recent: tuple[Replay, ...] = ()  # worth trying before a call's signature is worked out
        self.retraces: deque[str] = deque(maxlen=_MOST_KEPT)
        self.traces = 0

    def replays(self) -> Iterator[Replay]:
        for family in list(self._families.values()):
            yield from family.replays

    def find(self, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Replay | None:
        return self._families.get(signature.family(), _Family()).find(args, kwargs)

    def find_or_trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], hits: int) -> tuple[Replay | Fallback, bool]:
        """Also says whether it was found."""
        signature = Signature.of(args, kwargs)
        with self._lock:
            key = signature.family()
            family = self._families.get(key) or _Family()
            found = family.find(args, kwargs)
            self._families[key] = family
            self._families.move_to_end(key)
            if len(self._families) > _MOST_KEPT:
                self._families.popitem(last=False)
            replay = found or family.eager_only or self._trace_or_give_up(family, signature, args, kwargs, hits)
            self._latest = signature
            if isinstance(replay, Replay) and replay in family.replays:
                self._set_recent([replay, *(x for x in self._used if x is not replay)])
            return replay, found is not None

    def _set_recent(self, used: list[Replay]) -> None:
        self._used = tuple(used[:_RECENT_TRACES])
        self.recent = tuple(sorted(self._used, key=_specific_first))

    def _why(self, family: _Family, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if family.unreplayable:
            return family.unreplayable
        for replay in family.replays:
            miss = replay.run(args, kwargs, True)
            if isinstance(miss, Miss) and miss.reason:
                return miss.reason
        return self._latest and signature.difference_from(self._latest)

    def _trace_or_give_up(
        self, family: _Family, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any], hits: int
    ) -> Replay | Fallback:
        reason, varying = self._why(family, signature, args, kwargs), family.varying(signature)
        key = tuple(value for place, value in signature.places() if place not in varying)
        for refusal in family.refusals:
            if refusal.sizes_and_numbers == key and refusal.check_state() is None:
                return refusal.fallback
        earned = hits // _HITS_PER_TRACE + (self._eager_calls // _EAGER_CALLS_BEFORE_A_TRACE).bit_length()
        if family.traces[key] >= _TRACES_PER_SIGNATURE + earned or self.traces >= _TRACES_IN_ALL + earned:
            return self._give_up(family, reason)
        if reason:
            self.retraces.append(reason)
        try:
            traced, state = self._trace(family, args, kwargs, varying)
        except CannotWatchError as error:  # which may not last
            self.traces -= 1
            self._warn(f"runs eagerly: {error}")
            return Fallback(str(error))
        except NeedsEagerError as error:
            family.eager_only = Fallback(str(error))
            return family.eager_only
        family.traces[key] += 1
        hazard = state.hazard()
        if traced is None or (hazard and (family.unreplayable or not state.may_be_initialising())):
            return self._refuse(family, key, state, str(hazard))
        if bound := state.bound_to_tensor():
            state.restore()
            family.unreplayable = f"it binds {bound.path} to a tensor; update it in place, as in t[...] = new"
            return Fallback(family.unreplayable)
        if hazard or not state.adopt_flags():
            change = hazard or f"the function itself changes {state.changed()[0].path}, which a replay would not"
            family.unreplayable = change
            return self._replay(traced, args, kwargs)
        family.unreplayable = None
        state.forget_search()
        family.replays = [self._replay(traced, args, kwargs, state), *family.replays][:_MOST_KEPT]
        return family.replays[0]

    def _replay(
        self, traced: Traced, args: tuple[Any, ...], kwargs: dict[str, Any], state: CapturedState | None = None
    ) -> Replay:
        with self._clock.timing(DERIVING, traced.graph.nodes):
            return Replay(traced, args, kwargs, self._options, state, self._clock)

    def _refuse(self, family: _Family, key: Any, state: CapturedState, reason: str) -> Fallback:
        family.refusals = [_Refusal(key, state.unchanged_part(), Fallback(reason)), *family.refusals][:_MOST_KEPT]
        family.unreplayable = None
        state.restore(logs_too=True)
        self._warn(f"runs eagerly: {reason}")
        return family.refusals[0].fallback

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{user_line()}: {self._name} {message}", RuntimeWarning, 1)

    def _give_up(self, family: _Family, reason: str | None) -> Fallback:
        # A trace that checks values would run in vain before each eager call.
        family.replays = [x for x in family.replays if not x.traced.checks]
        self._set_recent([x for x in self._used if not x.traced.checks])
        self._warn(f"keeps being retraced, and now runs eagerly: {reason}")
        self._eager_calls += 1
        return Fallback("it kept being retraced")

    def _trace(
        self, family: _Family, args: tuple[Any, ...], kwargs: dict[str, Any], varying: set[Place]
    ) -> tuple[Traced | None, CapturedState]:
        """Where a trace with `varying` places fails, they are fixed: the plain trace has the last word.

        There is no trace where the search for state had to stop it.
        """
        self.traces += 1
        self._clock.restart()
        unsure: set[Place] = set()
        tensors = {leaf for leaf in flatten((args, kwargs))[0] if isinstance(leaf, Tensor)}
        keys: set[Tensor] = set()

        def learns_from(state: CapturedState) -> bool:
            """Whether the code that was searched needs to see more of the arguments as they are."""
            nonlocal varying
            new_keys = (tensors & state.keys) - keys
            numbers = {x for x in varying if x.axis is None and state.asks_for_types}  # `type` sees through stand-ins
            keys.update(new_keys)
            varying = varying - numbers
            return bool(new_keys or numbers)

        while True:
            TOTALS.traces += 1
            state = CapturedState(self._fn, args, kwargs)
            learns_from(state)
            try:
                with self._clock.timing(TRACING) as report:
                    traced = trace_function(state.watched(self._fn), args, kwargs, varying, keys, report)
            except UnguardableError:
                return None, state
            except NeedsEagerError:
                state.restore()
                raise
            except MustNotVaryError as error:
                family.fixed.update(error.places)
                varying = varying - family.fixed
            except Exception:
                if not learns_from(state):
                    if not varying:
                        raise
                    unsure, varying = varying, set()
            else:
                if not learns_from(state):
                    family.fixed |= unsure
                    return traced, state
            state.restore()

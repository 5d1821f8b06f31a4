"""What a compiled function does on a cache miss: it traces again, or else runs eagerly.

A size or a number that keeps changing becomes symbolic, so that one trace serves all of its values. The number of
traces is limited, so that a function which can never hit isn't traced without end.
"""

import warnings
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stagejit.backends.counters import TOTALS
from stagejit.closure.cache import MOST_KEPT, Args, Kwargs, Lookup, ReplayFamily, TraceCache
from stagejit.closure.captured.hazards import UnguardableError
from stagejit.closure.captured.state import CapturedState
from stagejit.closure.captured.watching import CannotWatchError
from stagejit.closure.dataclass_arguments import DataclassArguments, has_fields, taking_fields
from stagejit.closure.guards import Miss
from stagejit.closure.replay import Fallback, Replay, operands_of
from stagejit.closure.signature import Signature
from stagejit.closure.slow_calls import DERIVING, TRACING, CompileClock
from stagejit.eager.tensor import Tensor
from stagejit.errors import TracingError, user_line
from stagejit.fuse.scans import has_control_flow
from stagejit.stages.modes.nodes import CannotDeferError
from stagejit.stages.passes import inline_calls
from stagejit.stages.stage import Options
from stagejit.trace import MustNotVaryError, trace_function
from stagejit.tracing.effects import CheckedValue, SetFlag
from stagejit.tracing.records import CannotRollError, NeedsEagerError, Place, Traced
from stagejit.trees import flatten

_VALUES_BEFORE_A_NUMBER_VARIES = 3  # a number with only two values is as likely to be a flag or an exponent
# How many traces a function may make, for one signature and in all. It earns one more for every so many hits, and
# one for each doubling of the number of eager calls, from a first threshold on.
_TRACES_PER_SIGNATURE, _TRACES_IN_ALL = 8, 100
_HITS_PER_TRACE, _EAGER_CALLS_BEFORE_A_TRACE = 100, 1000
_CONTROL_FLOW = (
    "If it loops or branches on data, sj.func.while_loop, scan and cond need only one trace (see docs/control-flow.md)."
)


class _Refusal(NamedTuple):
    """A path through the function that depends on something unguardable. Its other paths may still compile."""

    sizes_and_numbers: Any
    check_state: Callable[[], Miss | None]  # gives None if the captured state would lead down this path again
    fallback: Fallback


@dataclass
class _History(ReplayFamily):
    """A family, with what has been learnt from tracing it."""

    seen: dict[Place, set[Any]] = field(default_factory=dict)  # the first few values of each size and number
    fixed: set[Place] = field(default_factory=set)  # the function needs these as plain numbers
    traces: Counter[Any] = field(default_factory=Counter)  # by the values of the sizes and numbers that don't vary
    unreplayable: str | None = None  # why the last trace could not be kept
    eager_only: Fallback | None = None
    refusals: list[_Refusal] = field(default_factory=list)

    def varying(self, signature: Signature) -> set[Place]:
        """Notes this call's sizes and numbers, and gives those that the next trace should make symbolic."""
        varying = set()
        for place, value in signature.places():
            seen = self.seen.setdefault(place, set())
            enough = _VALUES_BEFORE_A_NUMBER_VARIES if place.axis is None else 2
            if len(seen) < enough:
                seen.add(value)
            if len(seen) == enough and place not in self.fixed:
                varying.add(place)
        # A symbolic trace may fail and be tried again, which would repeat a function's changes to its own state.
        return set() if self.unreplayable else varying


class RetracingCache(TraceCache):
    _family_class = _History

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        super().__init__()
        self._fn, self._options = fn, options
        self._latest: Signature | None = None
        self._eager_calls = 0
        self._has_warned = False
        self._name = getattr(fn, "__name__", "the function")
        self._clock = CompileClock(self._name)
        self.retraces: deque[str] = deque(maxlen=MOST_KEPT)  # the reason for each
        self.traces = 0
        self.dataclasses = DataclassArguments()

    def _note_call(self, signature: Signature) -> None:
        self._latest = signature

    def _on_miss(self, family: _History, signature: Signature, args: Args, kwargs: Kwargs) -> Lookup:
        return family.eager_only or self._trace_or_give_up(family, signature, args, kwargs), False

    def _why_it_missed(self, family: _History, signature: Signature, args: Args, kwargs: Kwargs) -> str | None:
        if family.unreplayable:
            return family.unreplayable
        for replay in family.replays:
            miss = replay.run(args, kwargs, True)
            if isinstance(miss, Miss) and miss.reason:
                return miss.reason
        return self._latest and signature.difference_from(self._latest)

    def _trace_or_give_up(
        self, family: _History, signature: Signature, args: Args, kwargs: Kwargs
    ) -> Replay | Fallback:
        reason, varying = self._why_it_missed(family, signature, args, kwargs), family.varying(signature)
        key = tuple(value for place, value in signature.places() if place not in varying)
        for refusal in family.refusals:
            if refusal.sizes_and_numbers == key and refusal.check_state() is None:
                return refusal.fallback
        earned = self.hits // _HITS_PER_TRACE + (self._eager_calls // _EAGER_CALLS_BEFORE_A_TRACE).bit_length()
        if family.traces[key] >= _TRACES_PER_SIGNATURE + earned or self.traces >= _TRACES_IN_ALL + earned:
            return self._give_up(family, reason)
        if reason:
            self.retraces.append(reason)
        try:
            traced, state = self._trace(family, args, kwargs, varying)
        except CannotWatchError as error:  # as at a debugger's prompt, so a later call may succeed
            self.traces -= 1
            self._warn(f"runs eagerly: {error}")
            return Fallback(str(error))
        except NeedsEagerError as error:
            if isinstance(error, CannotRollError):
                self._warn(f"runs eagerly: {error}")
            family.eager_only = Fallback(str(error))
            return family.eager_only
        family.traces[key] += 1
        if self.dataclasses.note_captured(state.objects, (args, kwargs)):
            state.restore(logs_too=True)
            return Fallback("it captures a dataclass that it was also passed, which later calls take as one object")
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
            if has_control_flow(inline_calls(traced.graph)):
                state.restore(logs_too=True)  # a body may have made the change, and then less often than it runs
                return Fallback(change)
            return self._replay(traced, args, kwargs)  # it serves this call only, and isn't cached
        family.unreplayable = None
        state.forget_search()
        traced = traced.with_effects(*(SetFlag(fact.holder, fact.key, value) for fact, value in state.flags))
        return family.add(self._replay(traced, args, kwargs, state))

    def _replay(self, traced: Traced, args: Args, kwargs: Kwargs, state: CapturedState | None = None) -> Replay:
        with self._clock.timing(DERIVING, traced.graph.nodes):
            return Replay(
                traced, Signature.of(args, kwargs), operands_of(traced, args, kwargs), self._options, state, self._clock
            )

    def _refuse(self, family: _History, key: Any, state: CapturedState, reason: str) -> Fallback:
        family.refusals = [_Refusal(key, state.unchanged_part(), Fallback(reason)), *family.refusals][:MOST_KEPT]
        family.unreplayable = None
        state.restore(logs_too=True)
        self._warn(f"runs eagerly: {reason}")
        return family.refusals[0].fallback

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{user_line()}: {self._name} {message}", RuntimeWarning, 1)

    def _give_up(self, family: _History, reason: str | None) -> Fallback:
        # A trace that checks values has to run its stage before it can miss, which would slow every eager call.
        family.replays = [x for x in family.replays if not x.traced.effects_of(CheckedValue)]
        self._set_recent([x for x in self._last_used if not x.traced.effects_of(CheckedValue)])
        self._warn(f"keeps being retraced, and now runs eagerly: {reason}. {_CONTROL_FLOW}")
        self._eager_calls += 1
        return Fallback("it kept being retraced")

    def _trace(
        self, family: _History, args: Args, kwargs: Kwargs, varying: set[Place]
    ) -> tuple[Traced | None, CapturedState]:
        """Traces the call, and gives the captured state with it. The trace is None if that state is unguardable.

        If a trace with `varying` places fails for any reason, the call is traced again with plain numbers. Only an
        error from that trace reaches the user.
        """
        self.traces += 1
        self._clock.restart()
        unsure: set[Place] = set()
        tensors = {leaf for leaf in flatten((args, kwargs))[0] if isinstance(leaf, Tensor)}
        keys: set[Tensor] = set()

        def learns_from(state: CapturedState) -> bool:
            """Whether the search found code that needs an argument itself, where it was to get a stand-in."""
            nonlocal varying
            new_keys = (tensors & state.keys) - keys
            # `type(x)` would tell a run-time number from a plain one.
            numbers = {x for x in varying if x.axis is None and state.asks_for_types}
            keys.update(new_keys)
            varying = varying - numbers
            return bool(new_keys or numbers)

        may_defer = True
        while True:
            TOTALS.traces += 1
            state = CapturedState(self._fn, args, kwargs)
            learns_from(state)
            try:
                with self._clock.timing(TRACING) as report:
                    fn = taking_fields(state.watched(self._fn))
                    traced = trace_function(fn, args, kwargs, varying, keys, report, self._options.optimize, may_defer)
            except CannotDeferError:
                may_defer = False
            except UnguardableError:
                return None, state
            except NeedsEagerError:
                state.restore()
                raise
            except MustNotVaryError as error:
                family.fixed.update(error.places)
                varying = varying - family.fixed
            except Exception as error:
                if not learns_from(state):
                    if not varying and isinstance(error, TracingError) and has_fields((args, kwargs)):
                        # The user didn't ask for the fields to be traced, so code that needs their values must run.
                        state.restore()
                        self._warn(f"runs eagerly: {error}")
                        raise NeedsEagerError(f"it can't be traced on a dataclass's fields: {error}") from error
                    if not varying:
                        raise
                    unsure, varying = varying, set()
            else:
                if not learns_from(state):
                    family.fixed |= unsure
                    return traced, state
            state.restore()

"""A compiled function's traces, by signature. It is bounded, and never retraces without end."""

import threading
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from stagejit.backends.counters import TOTALS
from stagejit.closure.captured.state import CapturedState
from stagejit.closure.guards import Miss
from stagejit.closure.replay import GRADIENT_LEAVES_TRACE, Fallback, Replay
from stagejit.closure.signature import Signature
from stagejit.errors import user_line
from stagejit.stages.stage import Options
from stagejit.trace import NeedsEagerError, trace_function

_MOST_SIGNATURES = 64
_MOST_TRACES_PER_SIGNATURE = 8
_CALLS_THAT_EARN_A_RETRACE = 100
_RECENT_TRACES = 4


@dataclass
class _Entry:
    """The traces of one signature, which differ in captured state or in which inputs are the same."""

    replays: list[Replay] = field(default_factory=list)
    traces: int = 0
    unreplayable: str | None = None  # why the last trace could not be kept
    gave_up: Fallback | None = None


class TraceCache:
    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        self._fn, self._options = fn, options
        self._entries: OrderedDict[Signature, _Entry] = OrderedDict()
        self._lock = threading.RLock()
        self.recent: tuple[Replay, ...] = ()  # worth trying before a call's signature is worked out
        self.retraces: deque[str] = deque(maxlen=_MOST_SIGNATURES)
        self.traces = 0

    def replays(self) -> Iterator[Replay]:
        for entry in list(self._entries.values()):
            yield from entry.replays

    def find(self, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Replay | None:
        replays = self._entries.get(signature, _Entry()).replays
        return next((x for x in replays if not isinstance(x.run(args, kwargs, True), Miss)), None)

    def find_or_trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], hits: int) -> tuple[Replay | Fallback, bool]:
        """Also says whether it was found. The more `hits` the function has had, the more it may retrace."""
        signature = Signature.of(args, kwargs)
        with self._lock:
            found = self.find(signature, args, kwargs)
            entry = self._entries.setdefault(signature, _Entry())
            self._entries.move_to_end(signature)
            if len(self._entries) > _MOST_SIGNATURES:
                self._entries.popitem(last=False)
            replay = found or entry.gave_up or self._trace(entry, signature, args, kwargs, hits)
            if replay in entry.replays:
                assert isinstance(replay, Replay)
                self.recent = (replay, *(x for x in self.recent if x is not replay))[:_RECENT_TRACES]
            return replay, found is not None

    def _trace(
        self, entry: _Entry, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any], hits: int
    ) -> Replay | Fallback:
        reason = entry.unreplayable
        if entry.replays and reason is None:
            reason = entry.replays[0].run(args, kwargs, True).reason
        elif self.recent and reason is None:
            reason = signature.difference_from(self.recent[0].signature)
        if entry.traces >= _MOST_TRACES_PER_SIGNATURE + hits // _CALLS_THAT_EARN_A_RETRACE:
            entry.gave_up = Fallback(f"it was traced {entry.traces} times, and then {reason}")
            name = getattr(self._fn, "__name__", "the function")
            warnings.warn(f"{user_line()}: {name} now runs eagerly: {entry.gave_up.reason}", RuntimeWarning, 1)
            return entry.gave_up
        self.traces += 1
        TOTALS.traces += 1
        if reason:
            self.retraces.append(reason)
        state = CapturedState(self._fn, args, kwargs)
        try:
            traced = trace_function(self._fn, args, kwargs)
        except NeedsEagerError:
            entry.gave_up = GRADIENT_LEAVES_TRACE
            return entry.gave_up
        entry.traces += 1
        if changed := state.changed_by_trace():
            entry.unreplayable = f"the function itself changed {changed}, which a replay would not"
            return Replay(traced, args, kwargs, self._options)
        entry.unreplayable = None
        entry.replays = [Replay(traced, args, kwargs, self._options, state), *entry.replays][
            :_MOST_TRACES_PER_SIGNATURE
        ]
        return entry.replays[0]

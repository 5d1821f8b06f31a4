"""The cache of replays, and the call that goes through it. Compiled, traced, loaded and exported functions share both.

They differ only in what happens on a cache miss:

- a compiled function is traced again, or runs eagerly (`retracing.py`);
- a traced or a loaded function adapts a graph that it has stored, or raises (`stored.py`);
- a function from `to_jax` is traced again, or raises (`interop/jax_export.py`).
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from stagejit.closure.device_arguments import as_tensors, call_with_tensors, has_device_arrays
from stagejit.closure.guards import Miss
from stagejit.closure.ndarray_results import as_ndarrays
from stagejit.closure.replay import Fallback, Match, Replay
from stagejit.closure.signature import Signature
from stagejit.eager.interception import INTERCEPTOR
from stagejit.locks import Lock
from stagejit.stages.stage import Options

MOST_KEPT = 64  # families in a cache, and replays in a family
_MOST_RECENT = 4

# A replay for fixed sizes is faster than a general one that also serves the call, so it is tried first.
_is_general = attrgetter("is_general")

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Lookup = tuple[Replay | Fallback, bool]  # with whether the call counts as a hit


@dataclass
class ReplayFamily:
    """The replays for calls that differ only in sizes, numbers, captured state or the branches that they take."""

    replays: list[Replay] = field(default_factory=list)

    def find(self, args: Args, kwargs: Kwargs) -> Replay | None:
        replays = sorted(self.replays, key=_is_general)
        return next((x for x in replays if not isinstance(x.run(args, kwargs, True), Miss)), None)

    def add(self, replay: Replay) -> Replay:
        self.replays = [replay, *self.replays][:MOST_KEPT]
        return replay


class TraceCache:
    """Finds the replay that serves a call. A subclass says what to do when there is none."""

    _family_class = ReplayFamily

    def __init__(self) -> None:
        self.hits = 0
        self.recent: tuple[Replay, ...] = ()  # these are tried before the call's signature is even worked out
        self._last_used: tuple[Replay, ...] = ()
        self._families: OrderedDict[Any, ReplayFamily] = OrderedDict()
        self._lock = Lock()

    def _on_miss(self, family: Any, signature: Signature, args: Args, kwargs: Kwargs) -> Lookup:
        """Makes a replay for the call, and adds it to `family` if it can serve later calls too."""
        raise NotImplementedError

    def replays(self) -> Iterator[Replay]:
        for family in list(self._families.values()):
            yield from family.replays

    def find(self, args: Args, kwargs: Kwargs) -> Replay | None:
        """The replay that would serve the call, without tracing and without changing anything."""
        return self._families.get(Signature.of(args, kwargs).family(), ReplayFamily()).find(args, kwargs)

    def lookup(self, args: Args, kwargs: Kwargs) -> Lookup:
        """The replay that serves the call, which is made if the cache has none."""
        signature = Signature.of(args, kwargs)
        with self._lock:
            key = signature.family()
            family = self._families.get(key) or self._family_class()
            found = family.find(args, kwargs)
            self._families[key] = family
            self._families.move_to_end(key)
            if len(self._families) > MOST_KEPT:
                self._families.popitem(last=False)
            replay, is_hit = (found, True) if found else self._on_miss(family, signature, args, kwargs)
            self._note_call(signature)
            if isinstance(replay, Replay) and replay in family.replays:
                self._set_recent([replay, *(x for x in self._last_used if x is not replay)])
            return replay, is_hit

    def probe(self, args: Args, kwargs: Kwargs) -> tuple[Any, Match | Miss]:
        """The replay for the call and what it would run on, for a caller that runs the graph by itself."""
        for recent in self.recent:
            if type(match := recent.run(args, kwargs, True)) is Match:
                return recent, match
        replay, _ = self.lookup(args, kwargs)
        return replay, replay.run(args, kwargs, True) if isinstance(replay, Replay) else Miss(replay.reason)

    def _note_call(self, signature: Signature) -> None:
        """Is told of each call that none of the `recent` replays served."""

    def _set_recent(self, last_used: Iterable[Replay]) -> None:
        self._last_used = tuple(last_used)[:_MOST_RECENT]
        self.recent = tuple(sorted(self._last_used, key=_is_general))


def own_call_missed(miss: Miss) -> Fallback:
    """For a replay that misses the very call that it was made for, as when another thread changes captured state."""
    return Fallback(f"a fresh trace turned its own call away: {miss.reason or 'the arguments changed'}")


class CachedFunction:
    """A function whose calls are served by a `TraceCache`."""

    _cache: TraceCache
    _options: Options

    @property
    def hits(self) -> int:
        """How many calls were served without tracing."""
        return self._cache.hits

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        cache = self._cache
        if INTERCEPTOR.get() is None:
            for replay in cache.recent:
                result = replay.run(args, kwargs, False)
                if type(result) is not Miss:
                    is_hit = True
                    break
            else:
                result, is_hit = self._call_after_lookup(args, kwargs)
        else:
            result, is_hit = self._call_nested(args, kwargs)
        if type(result) is Fallback:
            result = self._fall_back(result.reason, args, kwargs)
        elif is_hit:
            cache.hits += 1
        return as_ndarrays(result, args, kwargs) if self._options.ndarrays else result

    def _call_after_lookup(self, args: Args, kwargs: Kwargs) -> tuple[Any, bool]:
        if has_device_arrays(args, kwargs):
            return call_with_tensors(self, args, kwargs), False  # that inner call counts the hit
        return self._run_lookup(args, kwargs)

    def _run_lookup(self, args: Args, kwargs: Kwargs) -> tuple[Any, bool]:
        replay, is_hit = self._replay_for(args, kwargs)
        result = replay if isinstance(replay, Fallback) else replay.run(args, kwargs, False)
        return own_call_missed(result) if isinstance(result, Miss) else result, is_hit

    def _replay_for(self, args: Args, kwargs: Kwargs) -> Lookup:
        return self._cache.lookup(args, kwargs)

    def _has_trace_for(self, args: Args, kwargs: Kwargs) -> bool:
        return self._cache.find(*as_tensors(args, kwargs)) is not None

    def _call_nested(self, args: Args, kwargs: Kwargs) -> tuple[Any, bool]:
        """A call under `vmap` or in a trace. Gives its result or a `Fallback`, and whether it counts as a hit."""
        raise NotImplementedError

    def _fall_back(self, reason: str, args: Args, kwargs: Kwargs) -> Any:
        """Runs a call that no replay can serve in some other way, or raises."""
        raise NotImplementedError

"""Notices which backward passes through a compiled function repeat, and keeps their plans.

Describing a tape costs a good part of what walking it does, and a plan as much as hundreds of walks. So a pass has to
earn each of them:

1. Its *summary*, a hash of its operations, costs almost nothing. Once a function has seen a few summaries, a pass
   with a new one is just walked.
2. Any other pass is described, but only now and then once that has often found no plan for its summary.
3. An outline that comes back gets a plan. It must come back more often, the more plans the function already has, and
   the more of them its structure has had.

A fold that a walk has to unfold costs more than it has saved. So if the passes that follow a recorded one go on being
walked, recorded passes are walked too for a long while.

All of this goes by counts and never by the clock, so a program takes the same path each time that it is run.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Literal

from stagejit.eager.constants import CONSTANTS
from stagejit.eager.engine import backpropagate, folded_history
from stagejit.eager.passes.candidates import MOST_SAMPLES, Structure, structure_of
from stagejit.eager.passes.fold import UNFOLDING, Fold
from stagejit.eager.passes.guessing import Guesses
from stagejit.eager.passes.outline import Description, Outline, describe
from stagejit.eager.passes.patterns import Pattern, pattern_of
from stagejit.eager.passes.plan import Plan
from stagejit.eager.passes.twin import PassArguments
from stagejit.eager.tape import Edge, TapeNode, Var, next_order
from stagejit.environment import is_switched_on
from stagejit.modes import Mode

MOST_PLANS, _MOST_PLANS_IN_ADVANCE = 32, 28
_MOST_SUMMARIES, _MOST_REASONS, _MOST_NODES = 1024, 16, 200_000
_SAMPLES_FOR_A_PATTERN, _MOST_PATTERNS = 3, 4
_FREE_SUMMARIES = 6  # how many are described the first time that they come
# To *look* at a pass is to describe it. A look at every 31st pass stays out of step with any shorter cycle of passes.
_FREE_MISSES, _WAIT = 6, 30
# After so many plans for a function, or for one structure, the next one takes twice as many looks.
_PLANS_PER_DOUBLING, _OWN_PLANS_PER_DOUBLING = 8, 6
# A gradient that is taken only a few times never pays for a plan. A fold shows that the program is past that.
_FEWEST_LOOKS, _LOOKS_WITH_A_FOLD, _LOOKS_AFTER_UNFOLDING = 4, 2, 8
_MOST_UNFOLDINGS, _REST_FACTOR = 100, 20  # a rest from folding is so many times as long as the streak that led to it

Seeds = Sequence[tuple[Edge, Var]]

_first, _order, _primitive = itemgetter(0), attrgetter("order"), attrgetter("primitive")
_edges, _pass_cache = attrgetter("edges"), attrgetter("pass_cache")


@dataclass(slots=True)
class _Summary:
    """What is known about the passes that have one summary."""

    plans: tuple[Plan, ...] = ()
    misses: int = 0  # how many looks in a row have found no plan
    wait: int = 0  # how many passes to walk before the next look


class PassCache:
    """With `at_once`, a pass is compiled the first time that it comes."""

    def __init__(self, *, at_once: bool = False) -> None:
        self._at_once = at_once
        self.guesses = Guesses()  # takes the place of `_GUESSES` under `using_pass_cache`
        self._is_off = is_switched_on("STAGEJIT_WALK_PASSES")
        self._summaries: dict[int, _Summary] = {}
        self._structures: dict[int, Structure] = {}
        self._plans: dict[Plan, _Summary] = {}  # the one that was used last comes last
        self._refusals: dict[str, None] = {}
        self._passes = self._compiled_passes = 0
        self._last_unfolding = -1  # the tape's order when a recorded pass last went through a fold by a walk
        # A *streak* of such walks, recorded or not, lasts until a plan is made, or serves a pass that isn't recorded.
        self._streak_length = 0
        self._streak_start = self._rest_end = 0  # as counts of passes

    def run(
        self, nodes: list[TapeNode], seeds: Seeds, targets: Collection[Edge] | None, create_graph: bool, retain: bool
    ) -> dict[Edge, Var] | None:
        """The gradients of a pass over the `nodes`, or None if it is to be walked."""
        self._passes += 1
        if self._is_off or (create_graph and self._passes < self._rest_end):
            return None
        key = hash((*map(_primitive, nodes), *map(type, nodes)))
        if (summary := self._summaries.get(key)) is None:
            if len(self._summaries) >= _MOST_SUMMARIES:
                self._summaries = {key: x for key, x in list(self._summaries.items()) if x.plans}
            summary = self._summaries[key] = _Summary()
            if len(self._summaries) > _FREE_SUMMARIES and not self._at_once:
                return None
        if summary.wait > 0:
            summary.wait -= 1
            return None
        description = describe([*nodes, PassArguments(seeds, targets, create_graph, retain)])
        for plan in summary.plans:
            if (sizes := plan.pattern.match(description[0])) is not None:
                break
        else:
            self._note_miss(summary)
            if (made := self._new_plan(summary, description.outline, nodes, create_graph)) is None:
                return None
            plan, sizes = made
        return self._run_plan(plan, summary, description, sizes, create_graph)

    def run_guess(self, plan: Plan, arguments: PassArguments, create_graph: bool) -> dict[Edge, Var] | None:
        """The gradients, if the pass is the one that the plan is for."""
        if (summary := self._plans.get(plan)) is None or (create_graph and self._passes + 1 < self._rest_end):
            return None
        if (description := plan.recognise(arguments)) is None or (sizes := plan.pattern.match(description[0])) is None:
            return None
        found = self._run_plan(plan, summary, description, sizes, create_graph)
        self._passes += found is not None
        return found

    def _run_plan(
        self, plan: Plan, summary: _Summary, description: Description, sizes: tuple[int, ...], create_graph: bool
    ) -> dict[Edge, Var] | None:
        try:
            found = plan.run(description, sizes)
        except Exception as error:  # the walk raises it again, unless only compiled code has it
            self._note_miss(summary)
            self._refuse(error)
            return None
        summary.misses = summary.wait = 0
        self._compiled_passes += 1
        if not create_graph:
            self._streak_length = 0
        self._plans[plan] = self._plans.pop(plan, summary)
        (self.guesses if _CHOSEN_CACHE.get() else _GUESSES).note(plan)
        return found

    def note_unfolding(self, create_graph: bool) -> None:
        """A pass through a fold is about to be walked."""
        if create_graph:
            self._last_unfolding = next_order()
        if not self._streak_length:
            self._streak_start = self._passes
        self._streak_length += 1
        if self._streak_length >= _MOST_UNFOLDINGS:
            self._streak_length, self._rest_end = 0, self._passes + _REST_FACTOR * (self._passes - self._streak_start)
            self._refuse("it has create_graph=True, and the passes that differentiate its results are walked")

    def _was_unfolded(self, nodes: list[TapeNode]) -> bool:
        """Whether a recorded pass has unfolded a part of this tape, most likely because it has no plan yet.

        Once it has one, this pass will have another outline, and a plan for the present one would be of no more use.
        """
        return next(filter(_edges, nodes)).order < self._last_unfolding < nodes[-1].order

    def _note_miss(self, summary: _Summary) -> None:
        summary.misses += 1
        summary.wait = _WAIT if summary.misses > _FREE_MISSES and not self._at_once else 0

    def _new_plan(
        self, summary: _Summary, outline: Outline, nodes: list[TapeNode], create_graph: bool
    ) -> tuple[Plan, tuple[int, ...]] | None:
        """Notes an outline that no plan serves, and makes one if that is due."""
        structure = structure_of(outline, self._structures)
        candidate = structure.candidate_for(outline)
        is_repeat = outline in candidate.samples
        candidate.note(outline, is_repeat)
        is_varying = len(candidate.samples) >= _SAMPLES_FOR_A_PATTERN and candidate.patterns < _MOST_PATTERNS
        # A Laplacian has a recorded pass for each column. A walk of one unfolds the tape for all the rest, so they
        # would get their plans only one by one, if each had to repeat first.
        has_fold = Fold in map(type, nodes)
        is_next_column = create_graph and has_fold and outline.shapes == structure.planned_shapes
        is_due = self._at_once or (is_next_column and len(self._plans) < _MOST_PLANS_IN_ADVANCE)
        if not (is_varying or ((is_repeat or is_due) and not candidate.has_failed)):
            return None
        doublings = len(self._plans) // _PLANS_PER_DOUBLING + structure.plans // _OWN_PLANS_PER_DOUBLING
        was_unfolded = self._was_unfolded(nodes)
        fewest_looks = _LOOKS_AFTER_UNFOLDING if was_unfolded else _LOOKS_WITH_A_FOLD if has_fold else _FEWEST_LOOKS
        if not is_due and candidate.looks < max(2 << doublings, fewest_looks):
            if candidate.looks > 2 and not was_unfolded and len(self._plans) < MOST_PLANS:
                summary.misses = summary.wait = 0  # a plan is in sight
            return None
        try:
            pattern = pattern_of(candidate.samples) if is_varying else Pattern(outline)
            if is_varying and not is_repeat and len(candidate.samples) < min(len(pattern.readings) + 2, MOST_SAMPLES):
                return None  # among so few samples, many sizes seem to depend on each other by chance
            plan = Plan(pattern, self)
        except Exception as error:  # the walk raises it again, unless it only says why there can be no plan
            candidate.patterns += is_varying
            candidate.has_failed |= not is_varying
            self._refuse(f"one stage can't serve all of its sizes ({error})" if is_varying else error)
            return None
        candidate.looks, candidate.patterns = 0, candidate.patterns + is_varying
        structure.plans, structure.planned_shapes = structure.plans + 1, pattern.outline.shapes
        self._keep(plan, summary)
        sizes = plan.pattern.match(outline)
        return None if sizes is None else (plan, sizes)

    def _keep(self, plan: Plan, summary: _Summary) -> None:
        with UNFOLDING:
            self._streak_length = 0
            summary.plans += (plan,)
            self._plans[plan] = summary
            if len(self._plans) > MOST_PLANS:
                oldest, owner = next(iter([*self._plans.items()]))
                owner.plans = tuple(x for x in owner.plans if x is not oldest)
                self._plans.pop(oldest, None)

    def _refuse(self, reason: Exception | str) -> None:
        if len(self._refusals) < _MOST_REASONS:
            self._refusals[str(reason) or type(reason).__name__] = None

    def report(self) -> Iterator[str]:
        """The lines for `jit_debug_info`."""
        if self._passes:
            walked = self._passes - self._compiled_passes
            yield f"backward passes: {self._compiled_passes} as one stage, {walked} walked, {len(self._plans)} plan(s)"
        yield from (f"a repeated backward pass is walked: {reason}" for reason in list(self._refusals))


_GUESSES = Guesses()  # across the caches of all functions
# The cache for all passes in place of each function's own, or False for none.
_CHOSEN_CACHE: ContextVar[PassCache | Literal[False] | None] = ContextVar("chosen_pass_cache", default=None)


class using_pass_cache(Mode, variables=(_CHOSEN_CACHE,)):
    """Runs a block with this cache for all of its backward passes. With False, all of them are walked."""


def run_pass(seeds: Seeds, targets: Collection[Edge] | None, create_graph: bool, retain: bool) -> dict[Edge, Var]:
    """`backpropagate`, by a plan if the pass has one. No interceptor may be running."""
    cache = _CHOSEN_CACHE.get() if CONSTANTS.get() is None else False
    if (guesses := _GUESSES if cache is None else cache and cache.guesses) and guesses.plans and seeds:
        found = guesses.run(PassArguments(seeds, targets, create_graph, retain), create_graph)
        if found is not None:
            return found
    ends = [*map(_first, seeds), *(targets or ())]
    nodes = sorted(folded_history(ends, min(map(_order, map(_first, targets))) if targets else -1), key=_order)
    caches = [*filter(None, map(_pass_cache, nodes))]
    if not caches:
        return backpropagate(seeds, targets, create_graph, retain, nodes)
    if cache is None:
        is_one_call = len(caches) == 1 and len([*filter(_edges, nodes)]) == 1  # and so one stage already
        cache = False if is_one_call else caches[-1]
    if cache and len(nodes) < _MOST_NODES:
        found = cache.run(nodes, seeds, targets, create_graph, retain)
        if found is not None:
            return found
    if Fold not in map(type, nodes):
        return backpropagate(seeds, targets, create_graph, retain, nodes)
    if cache:
        cache.note_unfolding(create_graph)
    return backpropagate(seeds, targets, create_graph, retain)

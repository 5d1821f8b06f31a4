"""Guesses the next pass's plan. Steps repeat, so it is most likely one that has followed the last plan before."""

import weakref
from collections.abc import Sequence

from stagejit.eager.passes.plan import Plan
from stagejit.eager.passes.twin import PassArguments
from stagejit.eager.tape import Edge, Var

_MOST_FOLLOWERS, _MOST_WRONG_GUESSES = 2, 4


class Guesses:
    """The `plans` to try on the next pass. It refers to them weakly, so that they go when their function does."""

    def __init__(self) -> None:
        self.plans: Sequence[weakref.ref[Plan]] = ()
        self._followers: list[weakref.ref[Plan]] = []  # the list of the plan that ran last, changed in place
        self._wrong = 0  # how many passes in a row none of the plans has served

    def note(self, plan: Plan) -> None:
        """The plan has just run."""
        if plan.is_short and (reference := weakref.ref(plan)) not in self._followers:
            self._followers[:] = reference, *self._followers[: _MOST_FOLLOWERS - 1]
        self.plans = self._followers = plan.followers
        self._wrong = 0

    def run(self, arguments: PassArguments, create_graph: bool) -> dict[Edge, Var] | None:
        """The gradients, if a guess is right."""
        for reference in self.plans:
            if (plan := reference()) and (found := plan.cache.run_guess(plan, arguments, create_graph)) is not None:
                return found
        self._wrong += 1
        if self._wrong >= _MOST_WRONG_GUESSES:
            self.plans = ()
        return None

"""Sorts the outlines that no plan has served into groups, for each of which one plan may be made."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from stagejit.eager.passes.fold import UNFOLDING
from stagejit.eager.passes.outline import Outline
from stagejit.eager.passes.patterns import integers_in

MOST_SAMPLES = 6
_MOST_RECENT = 32

_Value = TypeVar("_Value")


def _recent(table: dict[int, _Value], key: int, default: _Value) -> _Value:
    """`setdefault`, for a table that keeps only the entries that were used last."""
    with UNFOLDING:
        value = table[key] = table.pop(key, default)
        if len(table) > _MOST_RECENT:
            del table[next(iter(table))]
    return value


@dataclass(slots=True)
class Candidate:
    """Outlines that one plan might serve, though none has."""

    samples: list[Outline] = field(default_factory=list)
    looks: int = 0  # how often one of them has been described, since its last plan
    patterns: int = 0  # how many with symbols have been tried
    has_failed: bool = False  # whether a plan for fixed sizes could not be made

    def note(self, outline: Outline, is_repeat: bool) -> None:
        """It keeps the first few samples, and the latest."""
        self.looks += 1
        if not is_repeat:
            self.samples = [*self.samples[: MOST_SAMPLES - 1], outline]


@dataclass(slots=True)
class Structure:
    """The outlines of one structure that no plan has served.

    Some differ in more than their sizes, as the passes from `g[:, 0]` and from `g[:, 1]` do. An integer among the
    settings that has changed while no shape did is no size, so each of its values has a candidate of its own.
    """

    last: Outline
    choices: frozenset[int] = frozenset()  # the positions of those integers
    candidates: dict[int, Candidate] = field(default_factory=dict)
    plans: int = 0  # how many it has had
    planned_shapes: list[Any] | None = None  # those in the pattern of the last one

    def candidate_for(self, outline: Outline) -> Candidate:
        last, self.last = self.last, outline
        if outline.shapes == last.shapes and outline.settings != last.settings:
            pairs = zip(integers_in(outline.settings), integers_in(last.settings))
            self.choices |= {at for at, (x, y) in enumerate(pairs) if x != y}
        chosen = [x for at, x in enumerate(integers_in(outline.settings)) if at in self.choices] if self.choices else []
        return _recent(self.candidates, hash(tuple(chosen)), Candidate())


def structure_of(outline: Outline, known: dict[int, Structure]) -> Structure:
    """Sizes of 0 and 1 count as structure, since no symbol stands for them."""
    small_sizes = [min(size, 2) for shape in outline.shapes for size in shape]
    return _recent(known, hash((*outline.structure, *small_sizes)), Structure(outline))

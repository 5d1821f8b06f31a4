"""Linear differential operators such as a Laplacian, and which of them to collapse."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from itertools import product
from typing import NamedTuple


class Direction(NamedTuple):
    """One column of a target, which is moved in all of its rows at once."""

    target: int  # its number
    row_axes: int  # how many of the target's leading axes are rows
    column: int  # a flat index into the other axes


# A partial derivative, as its directions in sorted order. So equal mixed partials are one value.
MultiIndex = tuple[Direction, ...]


class Term(NamedTuple):
    """A partial derivative, times a weight that may differ from row to row, times a number."""

    partial: MultiIndex
    weight: int = 0  # its number in a list that is kept elsewhere. 0 stands for no weight.
    coefficient: float = 1.0


Operator = tuple[Term, ...]  # a sum, in sorted order


def joined(first: MultiIndex, second: MultiIndex) -> MultiIndex:
    return tuple(sorted(first + second))


def operator_of(terms: Iterable[Term]) -> Operator:
    """The sum of the terms, with like terms merged."""
    totals: dict[tuple[MultiIndex, int], float] = defaultdict(float)
    for partial, weight, coefficient in terms:
        totals[partial, weight] += coefficient
    return tuple(sorted(Term(*key, total) for key, total in totals.items() if total))


def composed(first: Operator, then: Operator) -> Operator:
    """`first` has no weights, since those would have derivatives too."""
    return operator_of(
        Term(joined(a.partial, b.partial), b.weight, a.coefficient * b.coefficient) for a in first for b in then
    )


def factored(operator: Operator) -> tuple[Term, Operator]:
    """A common weight and number, and what they multiply, so that multiples of one operator share their work."""
    number = max((term.coefficient for term in operator), key=abs)
    weight = operator[0].weight if all(term.weight == operator[0].weight for term in operator) else 0
    rest = tuple(Term(partial, 0 if weight else own, coefficient / number) for partial, own, coefficient in operator)
    return Term((), weight, number), rest


@cache
def splits(index: MultiIndex) -> tuple[tuple[MultiIndex, MultiIndex, int], ...]:
    """Each way to share the directions between two factors, with how often it occurs: the terms of Leibniz's rule."""
    counts, found = Counter(index), []
    for taken in product(*[range(count + 1) for count in counts.values()]):
        first = Counter(dict(zip(counts, taken)))
        ways = math.prod(map(math.comb, counts.values(), taken))
        found.append((tuple(first.elements()), tuple((counts - first).elements()), ways))
    return tuple(found)


def _below(index: MultiIndex) -> Iterator[MultiIndex]:
    return (part for part, rest, _ in splits(index) if part and rest)


class SweepPlan(NamedTuple):
    """A *sweep* carries one partial derivative, or one sum of them, forward through the graph.

    A partial needs the sweeps of all lower ones. But the highest partials enter every operation linearly, so a sum of
    them can be carried as one sweep: a Laplacian takes one sweep of second order, and not one for each input. That is
    called collapsing (Dangel, Siebert, Zeinhofer and Walther, "Collapsing Taylor Mode Automatic Differentiation",
    2025).
    """

    separate: frozenset[MultiIndex]  # the partials that get a sweep of their own
    sweeps: int


def plan_sweeps(operators: Collection[Operator]) -> SweepPlan:
    """Collapses wherever that takes fewer sweeps than carrying each partial would."""
    separate = {lower for operator in operators for term in operator for lower in _below(term.partial)}
    while True:
        highest = {tuple(term for term in operator if term.partial not in separate) for operator in operators}
        sums = {factored(each)[1] for each in highest if each}
        alone = {each[0].partial for each in sums if each[0].partial == each[-1].partial}
        if not (more := alone or {index for group in _overlapping(sums) for index in _unless_fewer(group)}):
            return SweepPlan(frozenset(separate), len(separate) + len(sums))
        separate |= more


def _unless_fewer(sums: Collection[Operator]) -> set[MultiIndex]:
    partials = {term.partial for operator in sums for term in operator}
    return set() if len(sums) < len(partials) else partials


def _overlapping(sums: Iterable[Operator]) -> list[set[Operator]]:
    """The groups of operators that are connected by shared partials."""
    groups: dict[MultiIndex, set[Operator]] = {}
    for operator in sums:
        group = {operator}.union(*(groups.get(term.partial, ()) for term in operator))
        groups.update((term.partial, group) for member in group for term in member)
    return list({id(group): group for group in groups.values()}.values())

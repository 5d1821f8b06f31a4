"""Finds one outline with symbolic sizes that covers several which differ only in their sizes.

The eager tape knows only numbers, so how its sizes depend on each other is guessed from samples. A wrong guess costs
only time: each pass compares all of its numbers with those that the pattern gives.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations_with_replacement
from operator import add, mul
from typing import Any

from stagejit.eager.passes.outline import Outline
from stagejit.ir.sizes import Size, UndecidedError, evaluator, symbol

_MOST_VARYING_SIZES = 24

_Column = tuple[int, ...]  # the values that one number has in the samples


class Pattern:
    """An outline whose sizes may be symbols. `readings` has, for each symbol, a shape and an axis where it stands."""

    def __init__(self, outline: Outline, readings: Sequence[tuple[int, int]] = ()) -> None:
        self.outline, self.readings = outline, readings
        self._numbers = evaluator(tuple(_numbers_of(outline))) if readings else None
        symbolic = dict.fromkeys(size for shape in outline.shapes for size in shape if isinstance(size, Size))
        self._sizes = evaluator(tuple(symbolic))

    def match(self, outline: Outline) -> tuple[int, ...] | None:
        """The values of the symbols with which the pattern is this outline, or None if there are none."""
        if self._numbers is None:
            return () if outline == self.outline else None
        if outline.structure != self.outline.structure:
            return None
        numbers = _numbers_of(outline)
        sizes = tuple([numbers[at][axis] if axis < len(numbers[at]) else 0 for at, axis in self.readings])
        # The derivative rules treat sizes of 0 and 1 apart, and take it that a symbolic size is neither.
        return sizes if min(sizes + self._sizes(sizes)) > 1 and self._numbers(sizes) == tuple(numbers) else None


def _numbers_of(outline: Outline) -> list[Any]:
    """The shapes and the settings. A closure's settings are a tuple of sizes too, and an operation's are a dict."""
    return outline.shapes + outline.settings


def integers_in(settings: Iterable[Any]) -> Iterator[int]:
    for item in settings:
        if isinstance(item, int):
            yield item
        elif isinstance(item, tuple | dict):
            yield from integers_in(item.values() if isinstance(item, dict) else item)


def _bases(known: dict[_Column, Any]) -> Iterator[tuple[_Column, Any]]:
    """The sizes that are known, and then the sums and the products of two of them."""
    yield from known.items()
    for combine in (add, mul):
        for (first, x), (second, y) in combinations_with_replacement(known.items(), 2):
            yield tuple(map(combine, first, second)), combine(x, y)


def _explained(column: _Column, known: dict[_Column, Any]) -> Any:
    """The column as a whole multiple of a basis plus a constant, or None if it is no such thing."""
    for values, size in _bases(known):
        low, high = values.index(min(values)), values.index(max(values))
        if low != high:
            slope = (column[high] - column[low]) // (values[high] - values[low])
            offset = column[low] - slope * values[low]
            if all(x == slope * value + offset for x, value in zip(column, values)):
                return slope * size + offset
    return None


def _merged(items: Sequence[Any], known: dict[_Column, Any]) -> Any:
    """One item for those that the samples have in one position, with a symbolic size wherever they differ."""
    first = items[0]
    if items.count(first) == len(items):
        return first
    if isinstance(first, tuple) and all(isinstance(x, tuple) and len(x) == len(first) for x in items):
        return tuple.__new__(type(first), [_merged(each, known) for each in zip(*items)])
    if isinstance(first, dict) and all(x.keys() == first.keys() for x in items):
        return {name: _merged([x[name] for x in items], known) for name in first}
    if all(type(x) is int for x in items) and (size := known.get(tuple(items)) or _explained(tuple(items), known)):
        return size
    raise UndecidedError("its operations change from one pass to the next in more than their sizes")


def pattern_of(samples: Sequence[Outline]) -> Pattern:
    """The samples have one structure, and sizes of 0 and 1 in the same places, since those are never symbols."""
    columns: dict[_Column, tuple[int, int]] = {}
    for at, shapes in enumerate(zip(*map(_numbers_of, samples))):
        for axis, column in enumerate(zip(*shapes) if isinstance(shapes[0], tuple) else ()):
            if min(column) != max(column):
                columns.setdefault(column, (at, axis))
    if len(columns) > _MOST_VARYING_SIZES:
        raise UndecidedError(f"more than {_MOST_VARYING_SIZES} of its sizes change from one pass to the next")
    known: dict[_Column, Any] = {}
    readings: list[tuple[int, int]] = []
    for column in sorted(columns, key=sum):
        if (size := _explained(column, known)) is None:
            size = symbol(len(readings))
            readings.append(columns[column])
        known[column] = size
    merged = [_merged(items, known) for items in zip(*map(_numbers_of, samples))]
    count = len(samples[0].shapes)
    return Pattern(Outline(samples[0].structure, merged[:count], merged[count:]), readings)

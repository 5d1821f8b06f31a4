"""Takes typed fields from untrusted JSON."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


def require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


@contextmanager
def within(place: str) -> Iterator[None]:
    """Puts `place` before the message of an error. It becomes a `ValueError`, whichever class a type rule raised."""
    try:
        yield
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        raise ValueError(f"{place}: {error}") from None


def typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}, but found {reprlib.repr(value)}")
    return value


def integer(value: Any, low: int, high: int) -> int:
    if not low <= typed(value, int) <= high:
        raise ValueError(f"{reprlib.repr(value)} is outside the range {low} to {high}")
    return value


def index(value: Any, sequence: Sequence[Any]) -> int:
    return integer(value, 0, len(sequence) - 1)


def item(value: Any, sequence: Sequence[T]) -> T:
    return sequence[index(value, sequence)]


def row(value: Any, count: int) -> list[Any]:
    if len(typed(value, list)) != count:
        raise ValueError(f"expected {count} items, but found {reprlib.repr(value)}")
    return value


def rows(value: Any, count: int) -> list[list[Any]]:
    return [row(each, count) for each in typed(value, list)]


def short(value: Any, most: int) -> list[Any]:
    require(len(typed(value, list)) <= most, f"a list has over {most} items")
    return value


def tagged(value: Any) -> tuple[str, Any]:
    tag, content = row(value, 2)
    return typed(tag, str), content


def record(value: Any, keys: Sequence[str]) -> dict[str, Any]:
    if typed(value, dict).keys() != set(keys):
        raise ValueError(f"expected the fields {sorted(keys)}, but found {reprlib.repr(sorted(value))}")
    return value


def named(value: Any, table: Mapping[str, T], what: str) -> T:
    if typed(value, str) not in table:
        raise ValueError(f"there is no {what} {reprlib.repr(value)} in this version of the format")
    return table[value]

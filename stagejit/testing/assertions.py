"""Assertions about how a function was compiled. Those about graphs read the listing that a user sees."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from stagejit.backends.counters import counters
from stagejit.closure.compile import function_behind
from stagejit.ir.primitive import PRIMITIVES, Family

_STAGE = re.compile(r"^stage (\d+)\n", re.MULTILINE)
_NODE = re.compile(r"^ *%\d+: .*? = (\w+)\(", re.MULTILINE)
_GROUP = re.compile(r"^  fusion group \d+:\n(?:    .*\n?)*", re.MULTILINE)


@contextmanager
def assert_compiled(*functions: Any) -> Iterator[None]:
    """In the block, each compiled function must hit, and must neither miss nor fall back to eager."""
    if not functions or not all(hasattr(each, "jit_debug_info") for each in functions):
        raise TypeError("assert_compiled takes one or more compiled functions")

    def counts(function: Any) -> tuple[int, int, int]:
        function = function_behind(function)
        fallbacks = getattr(function, "_fallbacks", {})  # a loaded function has none
        return function.hits, function.misses, sum(fallbacks.values())

    before, native_calls = [counts(each) for each in functions], counters().native_calls
    yield
    for function, earlier in zip(functions, before):
        hits, misses, fallbacks = (now - then for now, then in zip(counts(function), earlier))
        if misses or fallbacks or not hits:
            raise AssertionError(
                f"expected only hits, but got {hits} hit(s), {misses} miss(es) and {fallbacks} eager call(s)\n"
                f"{function.jit_debug_info()}"
            )
    if counters().native_calls == native_calls:
        raise AssertionError("no compiled stage ran")


def _stages(listing: Any, stage: int | None) -> dict[int, str]:
    text = str(listing)
    if "outputs: " not in text:
        raise TypeError(f"expected a listing from graph_for, a trace or a graph, not {listing!r}")
    parts = _STAGE.split(text)
    stages = dict(zip(map(int, parts[1::2]), parts[2::2])) or {0: text}
    if stage is not None and stage not in stages:
        raise ValueError(f"the listing has no stage {stage}; its last is {max(stages)}. Compile with a larger nderivs.")
    return stages if stage is None else {stage: stages[stage]}


def _check_names(names: Collection[str]) -> None:
    """Rejects an unknown operation, since a misspelt name would make a count of 0 pass."""
    if unknown := sorted(set(names).difference(PRIMITIVES)):
        raise ValueError(f"no operation is named {unknown[0]!r}; the names are {', '.join(sorted(PRIMITIVES))}")


def assert_graph_contains(listing: Any, operation: str, count: int | None = None, *, stage: int | None = None) -> None:
    """The listing, or one stage of it, has `count` nodes of this operation; by default, at least one."""
    _check_names([operation])
    found = sum(_NODE.findall(text).count(operation) for text in _stages(listing, stage).values())
    if found == 0 if count is None else found != count:
        raise AssertionError(f"expected {'some' if count is None else count} {operation}, but found {found}\n{listing}")


def assert_all_fused(listing: Any, *, except_for: Collection[str] = (), stage: int | None = None) -> None:
    """Each stage of the listing is one loop at most, besides views and the operations in `except_for`."""
    allowed = {except_for} if isinstance(except_for, str) else set(except_for)
    _check_names(allowed)
    allowed |= {name for name, primitive in PRIMITIVES.items() if primitive.family is Family.VIEW}
    for number, text in _stages(listing, stage).items():
        loops = [_NODE.findall(group) for group in _GROUP.findall(text)]
        loops += [[name] for name in _NODE.findall(_GROUP.sub("", text))]
        apart = ["+".join(names) for names in loops if not allowed.issuperset(names)]
        if len(apart) > 1:
            raise AssertionError(f"stage {number} has {len(apart)} separate parts: {', '.join(apart)}\n{listing}")

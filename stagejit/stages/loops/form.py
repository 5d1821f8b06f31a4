"""What the operands, the results and the attributes of a `scan` node mean."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from stagejit.ir.graph import Graph, Node, Value
from stagejit.ir.primitive import PRIMITIVES, Apply
from stagejit.ir.types import BOOL, INT64, Type
from stagejit.stages.passes import remove_dead_code, simplify

_Function = TypeVar("_Function", bound=Callable[..., Any])

# What decides the number of iterations.
LENGTH = "length"  # it is the attribute `length`
COUNT = "count"  # it is the last operand, which the body doesn't take. It lies between 0 and `length`.
FLAG = "flag"  # they go on while the first carry is true. Such a loop slices and stacks nothing.

FLAG_TYPE, COUNT_TYPE = Type(BOOL, ()), Type(INT64, ())


class Scan(NamedTuple):
    """The attributes of a `scan` node.

    The operands are the first values of the *carries*, the *sliced* arrays, of which each iteration takes one row, and
    the *fixed* ones. The results are the last values of the carries, the *sums* of what the iterations give, and the
    *stacks*, of which each iteration fills one row. The body's inputs and outputs come in the same orders.

    A derivative swaps those roles: the gradient by a sliced operand is a stack, and that by a fixed one is a sum.
    With a `COUNT`, the rows that no iteration fills hold arbitrary values.
    """

    body: Graph
    carries: int = 0
    sliced: int = 0
    sums: int = 0
    length: Any = 1  # the rows of the sliced operands and of the stacks
    bound: str = LENGTH
    reverse: bool = False  # whether the rows are visited from the last to the first
    recomputes: bool = False  # whether its derivative is to compute the body again, so that only carries are stacked

    @property
    def attrs(self) -> dict[str, Any]:
        return self._asdict()

    @property
    def repeats(self) -> bool:
        """False for a branch or a checkpoint, whose body runs at most once."""
        return self.length != 1 or self.bound == FLAG

    def split_operands(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """The carries, the sliced and the fixed ones among the operands or the body's inputs."""
        first_fixed = self.carries + self.sliced
        return (
            operands[: self.carries],
            operands[self.carries : first_fixed],
            operands[first_fixed : len(self.body.inputs)],
        )

    def split_results(self, results: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """The carries, the sums and the stacks among the results or the body's outputs."""
        first_stack = self.carries + self.sums
        return results[: self.carries], results[self.carries : first_stack], results[first_stack:]

    def stacked(self, row: Value) -> Type:
        return Type(row.dtype, (self.length, *row.shape))

    @property
    def result_types(self) -> tuple[Type, ...]:
        carries, sums, stacks = self.split_results(self.body.outputs)
        return (*(x.type for x in (*carries, *sums)), *map(self.stacked, stacks))

    def apply(self, ap: Apply, operands: Sequence[Any]) -> Sequence[Any]:
        return ap(PRIMITIVES["scan"], *operands, **self.attrs)


def result_types(*operands: Value, **attrs: Any) -> tuple[Type, ...]:
    """The type rule."""
    scan = Scan(**attrs)
    inputs, outputs = scan.body.inputs, scan.body.outputs
    if scan.carries + scan.sliced > len(inputs) or scan.carries + scan.sums > len(outputs):
        raise ValueError("the body has too few inputs or outputs")
    if isinstance(scan.length, int) and scan.length < 1:
        raise ValueError("a loop's length must be positive")
    carries, sliced, fixed = scan.split_operands(inputs)
    expected = [*(x.type for x in carries), *map(scan.stacked, sliced), *(x.type for x in fixed)]
    expected += [COUNT_TYPE] * (scan.bound == COUNT)
    if [x.type for x in operands] != expected:
        raise TypeError(f"the loop takes ({', '.join(map(str, expected))})")
    if [x.type for x in outputs[: scan.carries]] != expected[: scan.carries]:
        raise TypeError("the body changes the type of a carry")
    has_rows = scan.sliced or len(outputs) > scan.carries + scan.sums
    if scan.bound == FLAG and (has_rows or not carries or carries[0].type != FLAG_TYPE):
        raise TypeError("a loop that runs until a flag is false must carry that flag first, and has no rows")
    return scan.result_types


def once_per_body(function: _Function) -> _Function:
    """Caches a function of a `Scan` and of hashable arguments, for as long as the body exists."""

    @wraps(function)
    def cached(scan: Scan, *arguments: Any) -> Any:
        key, memo = (function, scan[1:], arguments), scan.body.memo
        if key not in memo:
            memo[key] = function(scan, *arguments)
        return memo[key]

    return cast(_Function, cached)


@once_per_body
def reads_first_values(scan: Scan) -> list[bool]:
    """For each carry, whether its first value is read, by the body or as the result of no iterations."""
    used = {*scan.body.outputs, *(x for node in scan.body.nodes for x in node.operands)}
    return [scan.bound != LENGTH or x in used for x in scan.body.inputs[: scan.carries]]


class Feed(NamedTuple):
    """An input of the body, and the operand that it comes from. That may be a value or anything that names one."""

    operand: Any
    input: Value


class Carry(NamedTuple):
    operand: Any
    input: Value
    output: Value


@dataclass
class Draft:
    """The parts of a scan, by role, while a pass puts one together."""

    carries: list[Carry] = field(default_factory=list)
    sliced: list[Feed] = field(default_factory=list)
    fixed: list[Feed] = field(default_factory=list)
    sums: list[Value] = field(default_factory=list)
    stacks: list[Value] = field(default_factory=list)
    count: Any = None

    @staticmethod
    def of(scan: Scan, operands: Sequence[Any]) -> Draft:
        carries, sliced, fixed = scan.split_operands(list(map(Feed, operands, scan.body.inputs)))
        following, sums, stacks = scan.split_results(scan.body.outputs)
        return Draft(
            [Carry(feed.operand, feed.input, output) for feed, output in zip(carries, following)],
            list(sliced),
            list(fixed),
            list(sums),
            list(stacks),
            operands[-1] if scan.bound == COUNT else None,
        )

    def finish(self, nodes: Sequence[Node], like: Scan, simplifies: bool = True) -> tuple[Scan, list[Any]]:
        """The scan with the other attributes of `like`, and its operands, without those that the body doesn't read.

        An operand that the draft didn't name is an ndarray.
        """
        firsts = [Feed(x.operand, x.input) for x in self.carries]
        inputs = tuple(x.input for x in (*firsts, *self.sliced, *self.fixed))
        outputs = (*(x.output for x in self.carries), *self.sums, *self.stacks)
        stage = max((x.stage for x in (*inputs, *(x for node in nodes for x in node.outputs))), default=0)
        body = Graph(inputs, tuple(nodes), outputs, stage)
        body = simplify(body, pinned=()) if simplifies else remove_dead_code(body)
        used = {*body.outputs, *(x for node in body.nodes for x in node.operands)}
        sliced, fixed = ([x for x in feeds if x.input in used] for feeds in (self.sliced, self.fixed))
        feeds = [*firsts, *sliced, *fixed] or [Feed(np.zeros((), BOOL), Value(FLAG_TYPE))]  # no node has none
        body = Graph(tuple(x.input for x in feeds), body.nodes, body.outputs, stage)
        scan = like._replace(body=body, carries=len(self.carries), sliced=len(sliced), sums=len(self.sums))
        return scan, [*(x.operand for x in feeds), *[self.count] * (like.bound == COUNT)]

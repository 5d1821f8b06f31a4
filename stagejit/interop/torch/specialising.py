"""Decides whether a node can be compiled, and specialises Dynamo's symbolic sizes where that is all it takes.

A *narrowing* fixes some symbols to their current values, or makes them equal to one another. It becomes one of
Dynamo's guards, so a call that breaks it gets a graph of its own.
"""

from collections.abc import Collection, Iterator
from itertools import combinations
from typing import Any

import sympy
import torch
from torch.fx import Graph

from stagejit.interop.torch.fallback import reason_of
from stagejit.interop.torch.records import CapturedNode, symbols_of
from stagejit.interop.torch.translation import translate

Narrowing = dict[Any, Any]  # for some symbols, the number or the other symbol that each must equal

# Once a frame reaches Dynamo's limit of graphs it runs eagerly, so we stop fixing sizes this many graphs before that.
_GRAPHS_TO_SPARE = 4


def refusal(each: CapturedNode, bound: Collection[Any]) -> str | None:
    """The reason why the node can't be compiled, or None. It is found by translating the node alone.

    `bound` holds the symbols whose values the graph provides at run time.
    """
    reason = _failure(each, bound, {})
    if reason is None:
        return reason
    shape_env = torch._guards.TracingContext.get().fake_mode.shape_env
    for narrowing in _narrowings(each, shape_env.backed_var_to_val):
        if narrowing and _failure(each, bound, narrowing) is None and _is_allowed(narrowing, each.node.graph):
            for symbol, value in narrowing.items():
                shape_env.evaluate_expr(sympy.Eq(symbol, value))
            return _failure(each, bound, {})
    return reason


def _failure(each: CapturedNode, bound: Collection[Any], narrowing: Narrowing) -> str | None:
    try:
        translation = translate([each], narrowing)
    except Exception as error:
        return reason_of(error)
    needed = {x for size in translation.symbols for x in size.free_symbols} | symbols_of(translation.numbers)
    return None if needed <= set(bound) else "it depends on a size that the graph doesn't name"


def _is_allowed(narrowing: Narrowing, graph: Graph) -> bool:
    """Sizes may be fixed only while graphs are to spare, and never one given to `mark_dynamic`, or Dynamo raises."""
    fixed = {symbol for symbol, value in narrowing.items() if value.is_Integer}
    marked = [
        node.meta["example_value"].shape[axis]
        for node in graph.find_nodes(op="placeholder")
        for axis in getattr(node.meta["grapharg"].example, "_dynamo_dynamic_indices", ())
    ]
    earlier_graphs = torch._guards.CompileContext.current_compile_id().frame_compile_id
    has_room = earlier_graphs < torch._dynamo.config.recompile_limit - _GRAPHS_TO_SPARE
    return not fixed or (has_room and not fixed & symbols_of(marked))


def _narrowings(each: CapturedNode, examples: dict[Any, Any]) -> Iterator[Narrowing]:
    """The narrowings to try, starting with those that later calls are least likely to break."""
    shapes = [ref.shape for ref in each.operands]
    symbols = sorted(symbols_of([*shapes, [call.args for call in each.calls]]) & examples.keys(), key=str)
    # Fake tensors don't check all the sizes that must agree, such as those of an index and its values.
    pairs = [(first, second) for first, second in combinations(symbols, 2) if examples[first] == examples[second]]
    yield from ({second: first} for first, second in pairs)
    equal = {second: first for first, second in reversed(pairs)}
    yield equal
    leading = symbols_of([shape[:1] for shape in shapes])  # these are probably batch sizes, which change most often
    inner = {symbol: examples[symbol] for symbol in symbols if symbol not in leading}
    yield inner
    yield inner | {second: first for first, second in reversed(pairs) if {first, second} <= leading}
    yield {symbol: examples[symbol] for symbol in symbols}

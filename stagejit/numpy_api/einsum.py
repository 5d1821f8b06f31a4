"""`einsum`, as matrix products of pairs of operands in the order that opt_einsum finds."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import opt_einsum

from stagejit.eager.handle import Step, follow
from stagejit.eager.tape import record
from stagejit.eager.tensor import Tensor, converted, operand, shape_of, wrap
from stagejit.ir.sizes import estimate
from stagejit.ir.types import INT64, Shape, supported
from stagejit.numpy_api.arguments import as_array, check_cast, stored
from stagejit.numpy_api.matrices import diagonal_steps
from stagejit.numpy_api.registry import implements, require_default
from stagejit.numpy_api.shapes import view
from stagejit.ops.arithmetic import copy, mul
from stagejit.ops.contraction import matmul
from stagejit.ops.movement import permuted, transpose
from stagejit.ops.shaping import reshaped, sum_

Labels = tuple[int, ...]  # one for each axis; those that an ellipsis stands for are negative

_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Factor(NamedTuple):
    value: Any
    labels: Labels

    def size(self, labels: Sequence[int]) -> int:
        return math.prod(self.value.shape[self.labels.index(label)] for label in labels)

    def grouped(self, *groups: Sequence[int]) -> Any:
        """The value with one axis for each group of labels."""
        moved = permuted(record, self.value, [self.labels.index(label) for group in groups for label in group])
        return reshaped(record, moved, tuple(map(self.size, groups)))

    def aligned(self, labels: Sequence[int]) -> Any:
        return self.grouped(*[[label] if label in self.labels else [] for label in labels])

    def summed(self, kept: Collection[int]) -> "_Factor":
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        labels = tuple(label for label in self.labels if label in kept)
        return _Factor(record(sum_, self.value, axes=axes), labels) if axes else self


def _multiplied(x: _Factor, y: _Factor, kept: Collection[int], sizes: dict[int, int]) -> _Factor:
    """The product of two factors, summed over the labels that aren't `kept`."""
    x, y = x.summed({*kept, *y.labels}), y.summed({*kept, *x.labels})
    # Following the larger operand's order of axes spares it a copy.
    larger = max(x, y, key=lambda factor: estimate(math.prod(factor.value.shape)))
    shared = [label for label in larger.labels if label in x.labels and label in y.labels]
    batch, inner = [label for label in shared if label in kept], [label for label in shared if label not in kept]
    rows, columns = ([label for label in factor.labels if label not in shared] for factor in (x, y))
    m, k, n = map(estimate, (x.size(rows), x.size(inner), y.size(columns)))
    if k <= 1 or m == n == 1:  # an outer or an inner product fuses with its neighbours
        labels = tuple(dict.fromkeys([*larger.labels, *x.labels, *y.labels]))
        return _Factor(record(mul, x.aligned(labels), y.aligned(labels)), labels).summed(kept)
    stack = [batch] if batch else []
    product = record(matmul, x.grouped(*stack, rows, inner), y.grouped(*stack, inner, columns))
    labels = (*batch, *rows, *columns)
    return _Factor(reshaped(record, product, tuple(sizes[label] for label in labels)), labels)


@lru_cache(maxsize=1024)
def _path(terms: tuple[Labels, ...], output: Labels, shapes: tuple[Shape, ...], method: str) -> Sequence[Sequence[int]]:
    if len(terms) <= 2:
        return [range(len(terms))]
    letters = {label: opt_einsum.get_symbol(i) for i, label in enumerate(dict.fromkeys(sum(terms, ())))}
    *inputs, result = ("".join(letters[label] for label in term) for term in (*terms, output))
    return opt_einsum.contract_path(f"{','.join(inputs)}->{result}", *shapes, shapes=True, optimize=method)[0]


def _without_repeats(shape: Shape, labels: Labels) -> tuple[list[Step], Shape, Labels]:
    """The view steps that take the diagonal wherever a label repeats, with the resulting shape and labels."""
    steps = []
    while len(set(labels)) < len(labels):
        second = next(axis for axis, label in enumerate(labels) if label in labels[:axis])
        first = labels.index(labels[second])
        if shape[first] != shape[second]:
            raise ValueError(f"the axes of a repeated subscript differ in size, {shape[first]} and {shape[second]}")
        more, shape = diagonal_steps(shape, first, second)
        steps += more
        labels = (*labels[:first], *labels[first + 1 : second], *labels[second + 1 :], labels[first])
    return steps, shape, labels


def _sizes(arrays: Sequence[Any], terms: Sequence[Labels]) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for x, labels in zip(arrays, terms):
        for label, size in zip(labels, shape_of(x)):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                raise ValueError(f"operands could not be broadcast together: one axis is {sizes[label]} and {size}")
    return sizes


def _factor(x: Any, labels: Labels, sizes: dict[int, int], dtype: np.dtype) -> _Factor:
    """An operand without repeated labels, and without the axes along which it is broadcast."""
    steps, shape, labels = _without_repeats(shape_of(x), labels)
    labels = tuple(label for label, size in zip(labels, shape) if size == sizes[label])
    value = reshaped(record, follow(record, operand(x), steps), tuple(sizes[label] for label in labels))
    value = converted(value, dtype)
    return _Factor(converted(value, INT64) if dtype.kind == "b" else value, labels)


def contract(
    arrays: Sequence[Any], terms: Sequence[Labels], output: Labels, dtype: Any = None, path: Any = "auto"
) -> Tensor:
    """Contracts the arrays, two at a time.

    `path` lists the operands to contract at each step, or names one of opt_einsum's strategies for choosing them.
    """
    dtype = supported(np.result_type(*[x.dtype for x in arrays]) if dtype is None else np.dtype(dtype))
    sizes = _sizes(arrays, terms)
    factors = [_factor(x, labels, sizes, dtype) for x, labels in zip(arrays, terms)]
    if isinstance(path, str):
        shapes = tuple(tuple(max(estimate(size), 1) for size in x.value.shape) for x in factors)
        path = _path(tuple(x.labels for x in factors), output, shapes, path)
    for step in path:
        *waiting, result = [factors.pop(position) for position in sorted(step, reverse=True)]
        while waiting:
            other = waiting.pop()
            kept = {*output, *(label for x in factors + waiting for label in x.labels)}
            result = _multiplied(result, other, kept, sizes)
        factors.append(result)
    if len(factors) != 1:
        raise ValueError(f"the path leaves {len(factors)} operands, not one")
    value = converted(factors[0].summed(output).aligned(output), dtype)
    return wrap(value if len(arrays) > 1 else record(copy, value))


def _written(sublist: Any) -> str:
    if any(item is not ... and not 0 <= item < len(_LETTERS) for item in sublist):
        raise ValueError(f"subscript is not within the valid range [0, {len(_LETTERS)})")
    return "".join("..." if item is ... else _LETTERS[item] for item in sublist)


def _labels(term: str, rank: int | None, broadcast_rank: int = 0) -> Labels:
    """Parses the subscripts of one term. `rank` is None for the output, whose ellipsis has `broadcast_rank` axes."""
    if not (match := _TERM.fullmatch(term)):
        raise ValueError(f"invalid subscripts {term!r} in einstein sum subscripts string")
    before, dots, after = match.groups()
    hidden = broadcast_rank if rank is None else rank - len(before + after)
    if hidden < 0 or (hidden and not dots):
        raise ValueError(f"the subscripts {term!r} don't match the number of dimensions, and '...' can't make it up")
    return (*map(ord, before), *range(-hidden, 0), *map(ord, after))


@lru_cache(maxsize=1024)
def _parse(subscripts: str, ranks: tuple[int, ...]) -> tuple[tuple[Labels, ...], Labels]:
    inputs, arrow, result = subscripts.replace(" ", "").partition("->")
    if inputs.count(",") + 1 != len(ranks):
        raise ValueError(f"the subscripts {subscripts!r} are not for {len(ranks)} operands")
    terms = tuple(map(_labels, inputs.split(","), ranks))
    counts = Counter(sum(terms, ()))
    if not arrow:
        return terms, tuple(sorted(label for label, count in counts.items() if count == 1 or label < 0))
    output = _labels(result, None, sum(label < 0 for label in counts))
    if len(set(output) & set(counts)) < len(output):
        raise ValueError(f"each output subscript in {subscripts!r} must appear once there, and in an input")
    return terms, output


def subscripts_and_arrays(operands: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts and the arrays, from either form of call."""
    if isinstance(operands[0], str):
        return operands[0], operands[1:]
    result = f"->{_written(operands[-1])}" if len(operands) % 2 else ""
    return ",".join(map(_written, operands[1::2])) + result, operands[:-1:2]


@implements(np.einsum)
def _einsum(
    *operands: Any, out: Any = None, optimize: Any = False, dtype: Any = None, order: str = "K", casting: str = "safe"
) -> Tensor:
    require_default("einsum", order=(order, "K", "C"))
    subscripts, given = subscripts_and_arrays(operands)
    arrays = list(map(as_array, given))
    terms, output = _parse(subscripts, tuple(x.ndim for x in arrays))
    if dtype is not None:
        for x in arrays:
            check_cast(x.dtype, np.dtype(dtype), casting)
    elif len(arrays) == 1 and out is None and output and set(output) == set(terms[0]):  # a view, as in NumPy
        steps, shape, labels = _without_repeats(shape_of(arrays[0]), terms[0])
        return view(arrays[0], [*steps, Step(transpose, {"axes": tuple(map(labels.index, output))}, shape)])
    elif out is not None:
        dtype = np.result_type(out.dtype, *[x.dtype for x in arrays])
    if isinstance(optimize, list) and optimize[0] == "einsum_path":
        optimize = optimize[1:]
    else:
        require_default("einsum", optimize=(optimize, False, True, None, "greedy", "optimal"))
    path = optimize if isinstance(optimize, list | str) else "auto"
    return stored(contract(arrays, terms, output, dtype, path), out)


@implements(np.einsum_path)
def _einsum_path(*operands: Any, optimize: Any = "greedy") -> Any:
    shapes: Any = [np.broadcast_to(0, x.shape) if isinstance(x, Tensor) else x for x in operands]
    return np.einsum_path(*shapes, optimize=optimize)

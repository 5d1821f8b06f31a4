"""The tape: immutable values, and the nodes that remember how they were computed."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from stagejit.devices import common_device, library_of
from stagejit.eager.computation import LARGE_ELEMENTS, compute, compute_large
from stagejit.eager.constants import CONSTANTS, noted_copy
from stagejit.eager.context import IN_BACKWARD
from stagejit.eager.interception import INTERCEPTOR
from stagejit.errors import GradientError
from stagejit.ir.graph import nested_nodes
from stagejit.ir.primitive import Apply, Attrs, Family, Primitive, Rules, with_typed_numbers
from stagejit.ir.types import Shape, Type
from stagejit.ops.arithmetic import mul, overwrite, stop_gradient
from stagejit.ops.masking import CarriesMasks, Mask, Role, masked_pull_back, operand_masks, role_of, starts_masks
from stagejit.stages.masks import MaskPaths
from stagejit.stages.taylor import Series, push_series

Edge = tuple["TapeNode", int]  # a node, and one of its outputs
Terms = dict[int, list[Any]]  # for each output that has a cotangent, the terms that add up to it
# What a node consists of, apart from its edges: a hashable label, its attributes or sizes, and what it holds, which is
# arrays, `Type`s and None.
Contents = tuple[Any, Any, Sequence[Any]]


class Var(NamedTuple):
    """A value on the tape, which never changes.

    data: an array, a value of the graph that is being traced, or a `Lane` under `vmap`.
    edge: the node and the output that computed it, or None if it doesn't require grad.
    """

    data: Any
    edge: Edge | None

    @property
    def shape(self) -> Shape:
        return self[0].shape

    @property
    def dtype(self) -> np.dtype:
        return self[0].dtype


# The same two properties, in a form that runs no Python code but that a type checker can't follow.
Var.shape, Var.dtype = property(attrgetter("data.shape")), property(attrgetter("data.dtype"))  # type: ignore[assignment, method-assign]

# Constructors that run no Python code, for the paths that every operation takes.
new_var: Callable[[tuple[Any, Edge | None]], Var] = partial(tuple.__new__, Var)
new_type: Callable[[tuple[np.dtype, Shape]], Type] = partial(tuple.__new__, Type)
edge_of = itemgetter(1)  # of a `Var`, or of a plain pair of its fields
_shared_type = lru_cache(maxsize=1024)(Type)  # for ndarrays; it leaves the garbage collector fewer objects to visit

_orders = itertools.count()
next_order = _orders.__next__


def reserve_orders(count: int) -> int:
    """The next order, after `count` others that no node will be given."""
    return next(itertools.islice(_orders, count, None))


_allocate = object.__new__
_NO_ATTRS: Attrs = {}


class MasksAtNode(NamedTuple):
    """What a backward pass knows about masks (`ops/masking.py`) when it comes to a node."""

    given: dict[int, Mask]  # by output, for the cotangents that have one
    wanted: Sequence[bool]  # for each edge, whether its gradient's mask is of use further back
    read: Sequence[bool]  # for each edge, whether that mask will reach a rule that reads it


class TapeNode:
    """A node is younger than its operands' nodes, so `order` sorts the tape."""

    __slots__ = ("__weakref__", "edges", "order")

    primitive: Primitive | None = None
    mask_paths = MaskPaths()  # only a node that stands for a whole graph has any
    # Whether, in a trace, each output is a graph value that no other tensor shares, so that all its uses are its own.
    has_own_value = False
    most_terms = 1  # of one cotangent, that `backward` would rather add up itself
    feeding: frozenset[int] = frozenset()  # the outputs that other outputs are computed from
    pass_cache: Any = None  # for a node that stands for compiled code, its function's `PassCache`

    def __init__(self, edges: Sequence[Edge | None]) -> None:
        self.edges, self.order = edges, next_order()

    def backward(self, ap: Apply, terms: Terms, needed: tuple[bool, ...], taps: tuple[int, ...]) -> Sequence[Any]:
        """A gradient or None for each edge, and then the whole gradient by each `feeding` output in `taps`.

        Cotangents and gradients are `Var`s when `ap` is `record`, and plain data otherwise.
        """
        raise NotImplementedError

    def mask_steps(self) -> Iterable[tuple[Role, Edge, Iterable[Edge | None]]]:
        """For each output, what the node does with its mask, the output itself, and the edges that the mask reaches."""
        return ()

    def takes_mask(self, output: int) -> bool:
        """Whether a mask on this output's cotangent could make a difference."""
        return False

    def masked_backward(
        self, ap: Apply, terms: Terms, needed: tuple[bool, ...], taps: tuple[int, ...], masks: MasksAtNode
    ) -> tuple[Sequence[Any], Sequence[Mask | None]]:
        """As `backward`, and also the mask of the gradient for each edge."""
        return self.backward(ap, terms, needed, taps), [None] * len(needed)

    def has_forward_rule(self, is_differentiated: bool) -> bool:
        """Whether `forward` may be called. `is_differentiated` says that its results will be differentiated again."""
        return False

    def edges_used(self, outputs: Collection[int]) -> Sequence[Edge | None]:
        """The edges, with None for those that the derivatives of these outputs don't depend on."""
        return self.edges

    def forward(
        self, ap: Apply, series: Sequence[Series | None], wanted: Mapping[int, bool], order: int
    ) -> Iterable[tuple[int, Series | None]]:
        """Each wanted output with its series of length `order`, from the series for each edge.

        `wanted` says, for each such output, whether its masks are of use. Coefficients are `Var`s when `ap` is
        `record`, and plain data otherwise.
        """
        raise NotImplementedError

    def release(self, terms: Terms) -> None:
        """Drops the saved values that a backward pass from these outputs has used."""

    def contents(self) -> Contents:
        """What `restore` takes. A pass can be compiled (`passes/`) only through nodes whose label isn't None."""
        return None, (), ()

    def restore(self, label: Any, settings: Any, held: Sequence[Any], edges: Sequence[Edge | None]) -> None:
        """Fills a blank node with the `contents` of another. The caller sets its edges and its order."""


class Leaf(TapeNode):
    """The node of a tensor that the user made require grad. `backward()` fills that tensor's `.grad`."""

    __slots__ = ("tensor",)

    has_own_value = True

    def __init__(self, tensor: Any) -> None:
        self.edges, self.order, self.tensor = (), next_order(), weakref.ref(tensor)


def freed_error() -> GradientError:
    return GradientError(
        "Trying to backward through the graph a second time, but its saved values have been freed. "
        "Pass retain_graph=True to the earlier backward() or grad()."
    )


class PrimitiveNode(TapeNode):
    """Keeps the data of its outputs, never their `Var`s, which would make a reference cycle."""

    __slots__ = ("attrs", "operands", "outputs", "primitive", "saves")

    primitive: Primitive
    has_own_value = True

    def __init__(
        self,
        primitive: Primitive,
        attrs: Attrs,
        given: Sequence[Any],
        datas: Sequence[Any],
        edges: Sequence[Edge | None],
        outputs: Sequence[Any],
    ) -> None:
        self.edges, self.order, self.primitive, self.attrs = edges, next_order(), primitive, attrs
        assert primitive.derivative is not None
        keeps_outputs, kept = primitive.derivative.reads(tuple([edge is not None for edge in edges]), attrs)
        self.saves = keeps_outputs or True in kept
        self.outputs = outputs if keeps_outputs else (None,) * len(outputs)
        self.operands: Sequence[Any] | None = [
            (data.copy() if type(operand) is np.ndarray else data) if keep else new_type((data.dtype, data.shape))
            for operand, data, keep in zip(given, datas, kept)
        ]

    def backward(self, ap: Apply, terms: Terms, needed: tuple[bool, ...], taps: tuple[int, ...]) -> Sequence[Any]:
        operands, outputs, derivative = self.operands, self.outputs, self.primitive.derivative
        # The two gradients of `x * x` are the same. A trace finds that out by itself.
        is_square = self.primitive is mul and operands and operands[0] is operands[1] and self.edges[0] == self.edges[1]
        if operands is None or (ap is record and self.saves):
            operands, outputs = self.saved_for(ap)
        if is_square and INTERCEPTOR.get() is None:
            return [ap(mul, terms[0][0], operands[0])] * 2
        cotangents = terms[0] if len(outputs) == 1 else [terms.get(at, [None])[0] for at in range(len(outputs))]
        assert derivative is not None
        return derivative.pull_back(ap, cotangents, outputs, operands, needed, self.attrs)

    def mask_steps(self) -> Iterable[tuple[Role, Edge, Iterable[Edge | None]]]:
        return [(role_of(self.primitive), (self, index), self.edges) for index in range(len(self.outputs))]

    def takes_mask(self, output: int) -> bool:
        return role_of(self.primitive) is not Role.DROPS

    def masked_backward(
        self, ap: Apply, terms: Terms, needed: tuple[bool, ...], taps: tuple[int, ...], masks: MasksAtNode
    ) -> tuple[Sequence[Any], Sequence[Mask | None]]:
        primitive, attrs, (operands, outputs) = self.primitive, self.attrs, self.saved_for(ap)
        cotangents = [terms[at][0] if at in terms else None for at in range(len(outputs))]
        given = list(map(masks.given.get, range(len(outputs))))
        gradients = masked_pull_back(ap, primitive, given, cotangents, outputs, operands, needed, attrs)
        is_selection = True in masks.read and role_of(primitive) is Role.SELECTS
        shape = getattr(cotangents[0], "shape", ())
        return gradients, operand_masks(ap, primitive, given[0], shape, operands, masks.wanted, attrs, is_selection)

    def has_forward_rule(self, is_differentiated: bool) -> bool:
        """Higher derivatives of eigenvalues depend on which of them are used, which only a backward pass knows."""
        if self.primitive.family is Family.CALL:
            return not self.primitive.runs_in_python
        return not (is_differentiated and role_of(self.primitive) is Role.READS)

    def forward(
        self, ap: Apply, series: Sequence[Series | None], wanted: Mapping[int, bool], order: int
    ) -> Iterable[tuple[int, Series | None]]:
        operands, outputs = self.saved_for(ap)
        return enumerate(push_series(ap, self.primitive, series, outputs, operands, self.attrs, order))

    def saved_for(self, ap: Apply) -> tuple[Sequence[Any], Sequence[Any]]:
        """The operands and the outputs, as the rules take them."""
        operands, outputs = self.operands, self.outputs
        if operands is None:
            raise freed_error()
        if ap is not record:
            return operands, outputs
        if (first := outputs[0]) is not None:
            outputs = (self.output(first, 0),) if len(outputs) == 1 else [*map(self.output, outputs, itertools.count())]
        if len(operands) == 2:  # the usual case, for which a comprehension takes twice as long
            (x, y), (x_edge, y_edge) = operands, self.edges
            return (
                x if type(x) is Type else new_var((x, x_edge)),
                y if type(y) is Type else new_var((y, y_edge)),
            ), outputs
        return [x if type(x) is Type else new_var((x, edge)) for x, edge in zip(operands, self.edges)], outputs

    def output(self, data: Any, index: int) -> Var:
        return new_var((data, (self, index) if data.dtype.kind == "f" else None))

    def release(self, terms: Terms) -> None:
        if self.saves:
            self.operands, self.outputs = None, ()

    def contents(self) -> Contents:
        return self.primitive, self.attrs, () if self.operands is None else (*self.operands, *self.outputs)

    def restore(self, label: Any, settings: Any, held: Sequence[Any], edges: Sequence[Edge | None]) -> None:
        self.primitive, self.attrs = label, settings
        self.operands, self.outputs = held[: len(edges)] if held else None, held[len(edges) :]
        keeps_outputs, kept = label.derivative.reads(tuple([edge is not None for edge in edges]), settings)
        self.saves = keeps_outputs or True in kept


class ControlNode(PrimitiveNode):
    """The node of a loop. Only some of its results may require grad, and masks go through its body."""

    __slots__ = ("is_active", "mask_paths")

    def __init__(self, primitive: Primitive, attrs: Attrs, *arguments: Any) -> None:
        super().__init__(primitive, attrs, *arguments)
        assert primitive.active_results is not None
        self.is_active = primitive.active_results(tuple([edge is not None for edge in self.edges]), attrs)
        self.mask_paths = MaskPaths(starts_masks=starts_masks(primitive, attrs))

    contents = TapeNode.contents

    def output(self, data: Any, index: int) -> Var:
        return new_var((data, (self, index) if self.is_active[index] else None))

    def masked_backward(
        self, ap: Apply, terms: Terms, needed: tuple[bool, ...], taps: tuple[int, ...], masks: MasksAtNode
    ) -> tuple[Sequence[Any], Sequence[Mask | None]]:
        derivative, (operands, outputs) = self.primitive.derivative, self.saved_for(ap)
        assert isinstance(derivative, CarriesMasks)
        cotangents = [terms[at][0] if at in terms else None for at in range(len(outputs))]
        given = list(map(masks.given.get, range(len(outputs))))
        return derivative.masked_pull_back(ap, given, cotangents, outputs, operands, needed, self.attrs)

    def has_forward_rule(self, is_differentiated: bool) -> bool:
        roles = (role_of(node.primitive) for node in nested_nodes(self.attrs["body"].nodes))
        return not (is_differentiated and Role.READS in roles)


def plain_apply() -> Apply:
    """The function that applies a primitive to bare data, without recording it on the tape."""
    return INTERCEPTOR.get() or compute


def record_unary(primitive: Primitive, x: np.ndarray, edge: Edge, attrs: Attrs = _NO_ATTRS) -> Var:
    """`record`, for eager code and a primitive that has one result and `Rules`. It takes a third of the time."""
    if x.size >= LARGE_ELEMENTS:
        data = compute_large(primitive, (x,), attrs)
    elif type(data := primitive.evaluate(x, **attrs) if attrs else primitive.evaluate(x)) is not ndarray:
        data = np.asarray(data)
    if data.dtype.kind != "f":
        return new_var((data, None))
    keeps_output, (keeps_x,) = primitive.derivative.reads_by_need[True,]  # type: ignore[union-attr]
    node = _allocate(PrimitiveNode)
    node.edges, node.order, node.primitive = (edge,), next_order(), primitive
    node.attrs, node.saves, node.outputs = attrs, keeps_output or keeps_x, (data,) if keeps_output else (None,)
    node.operands = (x if keeps_x else _shared_type(x.dtype, x.shape),)
    return new_var((data, (node, 0)))


def record_binary(primitive: Primitive, x: np.ndarray, x_edge: Edge | None, y: np.ndarray, y_edge: Edge | None) -> Var:
    """As `record_unary`, for two operands of which at least one has an edge, and no attributes."""
    if x.size >= LARGE_ELEMENTS or y.size >= LARGE_ELEMENTS:
        data = compute_large(primitive, (x, y), _NO_ATTRS)
    elif type(data := primitive.evaluate(x, y)) is not ndarray:
        data = np.asarray(data)
    if data.dtype.kind != "f":
        return new_var((data, None))
    needed = x_edge is not None, y_edge is not None
    keeps_output, (keeps_x, keeps_y) = primitive.derivative.reads_by_need[needed]  # type: ignore[union-attr]
    node = _allocate(PrimitiveNode)
    node.edges, node.order, node.primitive = (x_edge, y_edge), next_order(), primitive
    node.attrs, node.saves = _NO_ATTRS, keeps_output or keeps_x or keeps_y
    node.outputs = (data,) if keeps_output else (None,)
    node.operands = x if keeps_x else _shared_type(x.dtype, x.shape), y if keeps_y else _shared_type(y.dtype, y.shape)
    return new_var((data, (node, 0)))


def record(primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
    """Applies a primitive to `Var`s, numbers or ndarrays, and adds a node to the tape if an operand requires grad.

    An ndarray that isn't in a `Var` belongs to the user, who may write to it later, so a node saves a copy of it. A
    result that is computed from such arrays alone is returned as a bare ndarray too, since it may be a view of one.
    """
    interceptor = INTERCEPTOR.get()
    if interceptor is None and type(primitive.derivative) is Rules and not primitive.has_several_results:
        if len(operands) == 1:
            if type(x := operands[0]) is Var and type(data := x.data) is ndarray and (edge := x.edge):
                return record_unary(primitive, data, edge, attrs)
        elif len(operands) == 2 and not attrs:
            x, y = operands
            if type(x) is Var and type(data := x.data) is ndarray:
                if type(y) is Var:
                    if type(other := y.data) is ndarray and (x.edge or y.edge):
                        return record_binary(primitive, data, x.edge, other, y.edge)
                elif x.edge and (type(y) is int or type(y) is float):
                    return record_binary(primitive, data, x.edge, np.array(y, data.dtype), None)
            elif (type(x) is int or type(x) is float) and type(y) is Var and type(y.data) is ndarray and y.edge:
                return record_binary(primitive, np.array(x, y.dtype), None, y.data, y.edge)
    datas, edges, bare, numbers = [], [], 0, False
    for operand in operands:
        if type(operand) is Var:
            datas.append(operand[0])
            edges.append(operand[1])
        else:
            datas.append(operand)
            edges.append(None)
            bare += 1
            numbers = numbers or type(operand) is not np.ndarray
    if numbers:
        datas = with_typed_numbers(datas)
    saved = 0  # how many results are there only for the derivative
    if primitive.saving and any(edges):
        attrs, saved = primitive.saving(tuple([edge is not None for edge in edges]), attrs)
    if interceptor is None:
        result = compute(primitive, *datas, **attrs)
    else:
        result = interceptor.apply_recorded(primitive, operands, datas, attrs)
    if type(result) is not np.ndarray and library_of(result) and not IN_BACKWARD.get():
        common_device([operand[0] for operand in operands if type(operand) is Var])
    if not any(edges) or primitive.derivative is None:
        if (constants := CONSTANTS.get()) is not None:
            constants.note(primitive, [operand[0] for operand in operands if type(operand) is Var], result)
        if type(result) is tuple:
            return tuple(new_var((data, None)) for data in result)
        return result if bare == len(operands) and type(result) is np.ndarray else new_var((result, None))
    if type(result) is tuple:
        results = result
    elif result.dtype.kind == "f":
        results = (result,)
    else:
        return new_var((result, None))
    kind = ControlNode if primitive.active_results else PrimitiveNode
    node = kind(primitive, attrs, operands, datas, edges, results)
    if interceptor is not None and interceptor.tape_observer is not None:
        interceptor.tape_observer.note_node(node, operands, datas, results)
    if results is result:
        return tuple(node.output(data, index) for index, data in enumerate(results[: len(results) - saved]))
    return new_var((result, (node, 0)))


def constant(data: Any) -> Var:
    """A `Var` for data that was just made from the user's numbers or ndarrays, and so depends on no tensor."""
    if (constants := CONSTANTS.get()) is not None:
        constants.add(data)
    return new_var((data, None))


def owned(value: Var | np.ndarray) -> Var:
    """The value as a `Var`. A bare ndarray is copied, since the user may write to it."""
    return value if isinstance(value, Var) else constant(value.copy())


def stopped(data: Any) -> Var:
    """A `Var` for `data` that doesn't require grad.

    An interceptor is told as well, so that no gradient passes through it on the tape outside, or in a later stage.
    """
    interceptor = INTERCEPTOR.get()
    return new_var((noted_copy(data, interceptor(stop_gradient, data)) if interceptor else data, None))


def with_data(var: Var, data: Any) -> Var:
    """A `Var` with the edge of `var` and other data, which is what a write under `no_grad` leaves."""
    if var.edge is None:
        return stopped(data)
    new = stopped(data)
    if (interceptor := INTERCEPTOR.get()) is None:
        return new_var((compute(overwrite, var[0], new[0]), var[1]))
    # Under `vmap`, recording it keeps the value's place on the outer tape too.
    return new_var((interceptor.apply_recorded(overwrite, (var, new), (var.data, new.data), {}), var.edge))

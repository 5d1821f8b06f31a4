"""Runs a function once on the tape. Every derivative transform takes its backward or forward passes from that run."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

from stagejit.eager.context import GRAD_ENABLED, differentiating, enable_grad
from stagejit.eager.conversions import with_plain_refusals
from stagejit.eager.forward import propagate
from stagejit.eager.handle import read
from stagejit.eager.inner_gradients import backward_pass
from stagejit.eager.interception import EAGER, innermost, is_tracing
from stagejit.eager.opaque import transposable_backwards
from stagejit.eager.placement import constant_like, placed_like
from stagejit.eager.tape import Var, next_order, record, stopped
from stagejit.eager.tensor import Tensor, converted, wrap
from stagejit.errors import TracingError
from stagejit.func.conventions import as_var, is_none_of, is_numeric, is_tensor
from stagejit.func.nesting import flatten_data, leaves_like
from stagejit.func.perturbations import marked_as_transformed, may_be_differentiated, perturbed
from stagejit.ops.arithmetic import div, mul
from stagejit.stages.tangent import NoForwardRuleError
from stagejit.tracing.records import NeedsEagerError
from stagejit.trees import contains, is_dataclass, paths, unflatten


class Floats:
    """The floating-point arrays in a nested value, as a flat list. A None is kept, and has no derivative."""

    def __init__(self, value: Any, name: str) -> None:
        leaves, self._tree = flatten_data(value)
        self._present = [leaf is not None for leaf in leaves]
        self.vars: list[Var] = []
        for at, leaf in enumerate(leaves):
            if is_numeric(leaf) and (var := as_var(leaf)).dtype.kind == "f":
                self.vars.append(var)
            elif leaf is not None:
                path, kind = list(paths(self._tree, name))[at], getattr(leaf, "dtype", type(leaf).__name__)
                raise TypeError(f"only floating-point arrays and numbers have derivatives, but {path} is {kind}")

    def nested(self, items: Sequence[Any]) -> Any:
        """The nested value, with `items` in place of its arrays."""
        given = iter(items)
        return unflatten(self._tree, (next(given) if is_present else None for is_present in self._present))

    def tensors(self, vars: Sequence[Var]) -> Any:
        return self.nested(list(map(wrap, vars)))

    def matched(self, value: Any, name: str) -> list[Var]:
        """The tangents or cotangents in `value`, one for each of the arrays."""
        found = [leaf for leaf, is_present in zip(leaves_like(self._tree, value, name), self._present) if is_present]
        if any(leaf is None for leaf in found):
            raise TypeError(f"{name} has None in the place of an array")
        given = list(map(as_var, found))
        for var, own in zip(given, self.vars):
            if var.shape != own.shape:
                raise ValueError(f"{name} has an array of shape {var.shape} in the place of one of shape {own.shape}")
        return [placed_like(converted(var, own.dtype), own) for var, own in zip(given, self.vars)]

    def completed(self, derivatives: Sequence[Var | None]) -> list[Var]:
        """One tangent or gradient for each of the arrays, on its device, with zeros for those that are absent."""
        return [placed_like(x, own) if x else constant_like(0, own) for x, own in zip(derivatives, self.vars)]


def _returned(var: Var, keeps_edge: bool) -> Tensor:
    return wrap(var if keeps_edge else stopped(var.data))


def _returned_aux(aux: Any, given: Any, start: int) -> tuple[Any, list[Any]]:
    """`aux` as the caller gets it, and the dataclasses in it that are handed back as the very same objects.

    A dataclass is copied only if it holds a tensor whose node is newer than `start`, and isn't one of those `given`.
    """

    def is_new(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and (edge := read(leaf).edge) is not None and edge[0].order > start

    leaves, tree = flatten_data(aux, is_tensor, lambda x: is_none_of(given)(x) and contains(x, is_new))
    kept = GRAD_ENABLED.get() and may_be_differentiated(read(x).edge for x in leaves if isinstance(x, Tensor))
    returned = (_returned(read(x), kept) if isinstance(x, Tensor) else x for x in leaves)
    return unflatten(tree, returned), list(filter(is_dataclass, leaves))


def _without_unused_history(rows: list[list[Var | None]]) -> list[list[Var | None]]:
    """The same values, which require grad only if something outside could differentiate any of them."""
    if GRAD_ENABLED.get() and may_be_differentiated(x.edge for row in rows for x in row if x):
        return rows
    return [[x and stopped(x.data) for x in row] for row in rows]


class Linearised:
    """One run of `fn(primals)`. Its results require grad only if something outside could differentiate them."""

    def __init__(
        self,
        fn: Callable[[Any], Any],
        primals: Any,
        has_aux: bool = False,
        name: str = "primals",
        given: Any = None,
    ) -> None:
        """`given` has the caller's arguments. A dataclass among them comes back in `aux` as itself, not as a copy."""
        self.inputs, self._interceptor = Floats(primals, name), innermost()
        self._interceptor.note_requires_grad_read()  # which gradients are stopped below depends on it
        start = next_order()
        self._starts = list(map(perturbed, self.inputs.vars))
        with differentiating(True), marked_as_transformed(self._starts):
            returned, aux = with_plain_refusals(fn, [self.inputs.tensors(self._starts)], {}), None
            if has_aux:
                if not isinstance(returned, tuple | list) or len(returned) != 2:
                    raise TypeError("with has_aux=True, the function must return a pair: (result, aux)")
                returned, aux = returned
            self.outputs = Floats(returned, "result")
        self._keeps_edges = GRAD_ENABLED.get() and may_be_differentiated(var.edge for var in self.outputs.vars)
        self.aux, self.closed = _returned_aux(aux, given, start) if has_aux else (aux, [])

    def value(self) -> Any:
        return self.outputs.nested([_returned(var, self._keeps_edges) for var in self.outputs.vars])

    def pull_back(
        self, cotangents: Sequence[Var | None], retain_graph: bool = True, create_graph: bool = True
    ) -> list[Var | None]:
        """The gradient by each input that has one. An output whose cotangent is None is left out."""
        self._check_interceptor()
        outputs, seeds = [], []
        for var, given in zip(self.outputs.vars, cotangents):
            if var.edge and given:
                outputs.append(var)
                seeds.append(given)
        records = create_graph and (self._keeps_edges or may_be_differentiated(given.edge for given in seeds))
        # A backward pass from outside may come through the same nodes later, and would need their saved values.
        retains = retain_graph or records or self._keeps_edges
        found = backward_pass(outputs, seeds, self._starts, records, retains)
        # The gradients may depend on less than the results do, as when a parameter is only added to them.
        if records and not may_be_differentiated(var.edge for var in found.values()):
            found = {edge: stopped(var.data) for edge, var in found.items()}
        return [found.get(edge) for _, edge in self._starts if edge]

    def gradients(self, cotangents: Sequence[Var | None], retain_graph: bool = True) -> list[Var]:
        return self.inputs.completed(self.pull_back(cotangents, retain_graph, GRAD_ENABLED.get()))

    def push_forward(self, tangents: Sequence[Var | None]) -> list[Var | None]:
        """The tangent of each output that has one. An input whose tangent is None is held fixed."""
        with suppress(NoForwardRuleError):
            return self._by_forward_pass([tangents])[0]
        return self._by_transposition(tangents)

    def push_series(self, coefficients: Sequence[Sequence[Var]]) -> list[list[Var | None]]:
        """For each order from 1 on, the Taylor coefficient of each output that has one, from those of the inputs."""
        if len(coefficients) < 2:
            return list(map(self.push_forward, coefficients))
        with suppress(NoForwardRuleError):
            return self._by_forward_pass(coefficients)
        return self._by_repeated_tangents(coefficients)

    def _by_forward_pass(self, coefficients: Sequence[Sequence[Var | None]]) -> list[list[Var | None]]:
        seeds = {edge: terms for (_, edge), *terms in zip(self._starts, *coefficients) if terms[0]}
        edges = (x.edge for terms in seeds.values() for x in terms)
        records = GRAD_ENABLED.get() and (self._keeps_edges or may_be_differentiated(edges))
        found = propagate(seeds, [var.edge for var in self.outputs.vars], len(coefficients), records)
        return _without_unused_history(found) if records else found

    def _by_repeated_tangents(self, coefficients: Sequence[Sequence[Var]]) -> list[list[Var | None]]:
        """Differentiates the last order's result along the path, again and again, so the work grows exponentially.

        The coefficients move along the path too: coefficient k has the tangent `(k + 1) * coefficient[k + 1]`.
        """
        moving = [list(map(perturbed, terms)) for terms in coefficients]
        varied = [x for terms in moving[:-1] for x in terms]
        run, found = copy(self), list[list[Var | None]]()
        run.inputs = Floats(list(map(wrap, [*self.inputs.vars, *varied])), "primals")
        run._starts, run._keeps_edges = [*self._starts, *varied], True
        with enable_grad(), marked_as_transformed(run._starts):
            tangents = [record(mul, x, k) for k, terms in enumerate(moving, 1) for x in terms]
            for k in range(1, len(moving) + 1):
                terms = [record(div, x, k) for x in run.outputs.completed(run.push_forward(tangents))]
                run.outputs = Floats(list(map(wrap, terms)), "result")
                found.append(terms)
        return _without_unused_history(found)

    def _by_transposition(self, tangents: Sequence[Var | None]) -> list[Var | None]:
        """The tangents as the derivative of a backward pass by its cotangents, which uses up two orders.

        That pass is linear in the cotangents, so its derivative is the same at any values of them, such as zeros.
        """

        def pull_back(cotangents: list[Tensor]) -> list[Tensor]:
            return list(map(wrap, self.gradients(list(map(read, cotangents)))))

        with transposable_backwards():
            transposed = Linearised(pull_back, [wrap(constant_like(0, var)) for var in self.outputs.vars])
        return transposed.pull_back(tangents, create_graph=GRAD_ENABLED.get())

    def _check_interceptor(self) -> None:
        if innermost().is_within(self._interceptor):
            return
        if self._interceptor is EAGER and is_tracing():
            raise NeedsEagerError("it calls the function of a vjp that was taken outside")
        raise TracingError("the function that vjp returns can't be taken into or out of a trace, or out of vmap")

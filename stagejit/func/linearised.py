"""Runs a function once on the tape. Every derivative transform takes its backward passes from such a run."""

from collections.abc import Callable, Sequence
from typing import Any

from stagejit.eager.context import GRAD_ENABLED, differentiating, enable_grad
from stagejit.eager.conversions import with_plain_refusals
from stagejit.eager.engine import backpropagate
from stagejit.eager.handle import read
from stagejit.eager.interception import EAGER, innermost, is_tracing
from stagejit.eager.placement import placed_like
from stagejit.eager.tape import Var, new_var, plain_apply, stopped
from stagejit.eager.tensor import Tensor, converted, wrap
from stagejit.errors import TracingError
from stagejit.func.conventions import as_var, is_numeric, is_tensor
from stagejit.func.nesting import Test, flatten_data, leaves_like
from stagejit.func.perturbations import marked_as_transformed, may_be_differentiated, perturbed
from stagejit.ops.shaping import filled
from stagejit.tracing.records import NeedsEagerError
from stagejit.trees import paths, unflatten


def constant_like(number: float, var: Var) -> Var:
    return placed_like(new_var((filled(plain_apply(), number, var), None)), var)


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


def _returned(var: Var, keeps_edge: bool) -> Tensor:
    return wrap(var if keeps_edge else stopped(var.data))


def _returned_aux(aux: Any, may_open: Test | None) -> Any:
    leaves, tree = flatten_data(aux, is_tensor, may_open)
    kept = GRAD_ENABLED.get() and may_be_differentiated(read(x).edge for x in leaves if isinstance(x, Tensor))
    return unflatten(tree, (_returned(read(x), kept) if isinstance(x, Tensor) else x for x in leaves))


class Linearised:
    """One run of `fn(primals)`. Its results require grad only if something outside could differentiate them."""

    def __init__(
        self,
        fn: Callable[[Any], Any],
        primals: Any,
        has_aux: bool = False,
        name: str = "primals",
        may_open_aux: Test | None = None,
    ) -> None:
        """`may_open_aux` rejects the dataclasses that must come back in `aux` as themselves, and not as copies."""
        self.inputs, self._interceptor = Floats(primals, name), innermost()
        self._interceptor.note_requires_grad_read()  # which gradients are stopped below depends on it
        starts = list(map(perturbed, self.inputs.vars))
        self._targets = [var.edge for var in starts if var.edge]
        with enable_grad(), differentiating(True), marked_as_transformed(self._targets):
            returned, aux = with_plain_refusals(fn, [self.inputs.tensors(starts)], {}), None
            if has_aux:
                if not isinstance(returned, tuple | list) or len(returned) != 2:
                    raise TypeError("with has_aux=True, the function must return a pair: (result, aux)")
                returned, aux = returned
            self.outputs = Floats(returned, "result")
        self._keeps_edges = GRAD_ENABLED.get() and may_be_differentiated(var.edge for var in self.outputs.vars)
        self.aux = _returned_aux(aux, may_open_aux) if has_aux else None

    def value(self) -> Any:
        return self.outputs.nested([_returned(var, self._keeps_edges) for var in self.outputs.vars])

    def pull_back(
        self, cotangents: Sequence[Var | None], retain_graph: bool = True, create_graph: bool = True
    ) -> list[Var | None]:
        """The gradient by each input that has one. An output whose cotangent is None is left out."""
        self._check_interceptor()
        seeds = [(var.edge, given) for var, given in zip(self.outputs.vars, cotangents) if var.edge and given]
        records = create_graph and (self._keeps_edges or may_be_differentiated(given.edge for _, given in seeds))
        # A backward pass from outside may come through the same nodes later, and would need their saved values.
        found = backpropagate(seeds, set(self._targets), records, retain_graph or records or self._keeps_edges)
        # The gradients may depend on less than the results do, as when a parameter is only added to them.
        if records and not may_be_differentiated(var.edge for var in found.values()):
            found = {edge: stopped(var.data) for edge, var in found.items()}
        return [found.get(edge) for edge in self._targets]

    def gradients(self, cotangents: Sequence[Var | None], retain_graph: bool = True) -> list[Var]:
        return self.completed(self.pull_back(cotangents, retain_graph, GRAD_ENABLED.get()))

    def completed(self, gradients: Sequence[Var | None]) -> list[Var]:
        """The gradients on their inputs' devices, with zeros for the inputs that weren't used."""
        return [placed_like(x, own) if x else constant_like(0, own) for x, own in zip(gradients, self.inputs.vars)]

    def _check_interceptor(self) -> None:
        if innermost().is_within(self._interceptor):
            return
        if self._interceptor is EAGER and is_tracing():
            raise NeedsEagerError("it calls the function of a vjp that was taken outside")
        raise TracingError("the function that vjp returns can't be taken into or out of a trace, or out of vmap")

"""Checks by finite differences the gradients that the function takes inside itself.

An inner gradient is the derivative of the part of the tape that lies between its targets and its roots. That part is
replayed as a function of the targets. Whatever else it reads keeps the value that it had, which is just how the
gradient treats a detached tensor, a random draw or a weight that an optimiser has updated. A gradient that was taken
with `create_graph=True` is itself on the tape, so a derivative of any depth is checked as a first derivative.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from stagejit.eager.batcher import Batcher, Lane
from stagejit.eager.engine import backpropagate
from stagejit.eager.forward import propagate
from stagejit.eager.interception import intercepting
from stagejit.eager.tape import Edge, TapeNode, Var, record
from stagejit.errors import VerificationError
from stagejit.ir.types import FLOAT64
from stagejit.ops.arithmetic import add, sub
from stagejit.ops.calls import opaque
from stagejit.stages.tangent import NoForwardRuleError
from stagejit.verification.differences import Differences
from stagejit.verification.hooks import Hook
from stagejit.verification.report import INNER, Report
from stagejit.verification.sandbox import Sandbox
from stagejit.verification.subject import EagerSubject, Orders, Point, Sweep
from stagejit.verification.tape_log import Derivative, Operation, TapeLog


def check_inner_gradients(log: TapeLog, sandbox: Sandbox, report: Report, label: str) -> None:
    """Checks each derivative in the log, which a float64 run under `sandbox` has filled."""
    for derivative in log.derivatives.values():
        operations, is_complete = log.between(set(derivative.targets), derivative.roots)
        if not is_complete:
            report.count(0, INNER, False)
        try:
            _check(log, sandbox, report, derivative, operations, label)
        except VerificationError as error:
            advice = _advice(log, sandbox, report.seed, derivative, operations, label)
            raise VerificationError(f"{error}. {advice}") from None


def _check(
    log: TapeLog, sandbox: Sandbox, report: Report, derivative: Derivative, operations: Sequence[Operation], label: str
) -> None:
    if derivative.forward_order:
        with suppress(NoForwardRuleError):  # a few forward rules can't be differentiated, as this check needs
            return _ForwardReplay(log, sandbox, report, derivative, operations).check(label)
    _Replay(log, sandbox, report, derivative, operations).check(label)


def _advice(
    log: TapeLog, sandbox: Sandbox, seed: int, derivative: Derivative, operations: Sequence[Operation], label: str
) -> str:
    """Finds the operation whose rule is wrong, by checking each alone. A `Function` is the likeliest, so is first."""
    for operation in sorted(operations, key=lambda each: each.node.primitive is not opaque):
        node = operation.node
        roots = tuple((node, at) for at, x in enumerate(operation.results) if x.dtype.kind == "f")
        alone = derivative._replace(roots=roots, targets=tuple(dict.fromkeys(filter(None, node.edges))))
        # The derivative of a `Function`'s backward also needs the calls that made its private tape.
        needed = log.between(set(alone.targets), roots)[0] if node.primitive is opaque else [operation]
        try:
            _check(log, sandbox, Report("", 0, seed), alone, needed, label)
        except VerificationError:
            if node.primitive is not opaque:
                kind = "forward" if derivative.forward_order else "derivative"
                return f"The {kind} rule of {node.primitive.name} is wrong"
            name, is_backward, _ = re.sub(r"vmap\(|\)", "", str(node.attrs["callback"])).partition(".backward")
            if is_backward:
                return (
                    f"A derivative of {name}.backward is wrong: it must use differentiable operations on saved inputs "
                    "or outputs, and any Function that it calls must be right"
                )
            return f"{name}.backward is not the derivative of its forward. If that is meant, pass inner_gradients=False"
    return "No single operation's rule was found to be wrong"


def _batchers(datas: Iterable[Any]) -> list[Batcher]:
    """The `vmap`s that map any of the data, outermost first."""
    found: set[Batcher] = set()
    for data in datas:
        while type(data) is Lane:
            found.add(data.batcher)
            data = data.var.data
    return sorted(found, key=lambda batcher: sum(map(batcher.is_within, found)))


def _operands_holding(data: Any, log: TapeLog) -> list[str]:
    """The names of the call's operands that have this data. A transform differentiates by a copy of its argument."""
    while type(data) is Lane:
        data = data.var.data
    return sorted(
        (name for name, x in log.operands.items() if np.array_equal(x, data)),
        key=lambda name: log.operands[name] is not data,
    )


class _Replay(EagerSubject):
    """The logged operations of one derivative, as a function of its targets.

    Under `vmap` the operations are replayed under the same batchers. A point then has a leading axis for each of them,
    so that every example has targets of its own.
    """

    def __init__(
        self, log: TapeLog, sandbox: Sandbox, report: Report, derivative: Derivative, operations: Sequence[Operation]
    ) -> None:
        super().__init__(report)
        self._sandbox, self._derivative = sandbox, derivative
        self._steps = [(each, log.sources(each)) for each in operations]
        # The data that each edge had in the logged run. For a target, that is the data of its first use.
        self._logged: dict[Edge, Any] = {(x.node, at): data for x in operations for at, data in enumerate(x.results)}
        for operation, sources in self._steps:
            for edge, data in zip(sources, operation.operands):
                if edge is not None:
                    self._logged.setdefault(edge, data)
        self._batchers = _batchers(data for each in operations for data in each.operands)
        self._interceptor = self._batchers[-1] if self._batchers else sandbox
        self._targets: dict[str, Edge] = {}
        for position, edge in enumerate(derivative.targets):
            if edge in self._logged:
                names = [
                    *_operands_holding(self._logged[edge], log),
                    f"input {position} of shape {self._logged[edge].shape}",
                ]
                self._targets[next(name for name in names if name not in self._targets)] = edge
        self.given = {name: self._whole(self._logged[edge]) for name, edge in self._targets.items()}
        self._operands = self.given
        # Only a `Function` can have given float32 here, and another `Function` may insist on getting it.
        self.differentiable = [name for name, x in self.given.items() if x.dtype == FLOAT64]

    def check(self, label: str) -> None:
        for _ in range(len(self.given) - len(self.differentiable)):
            self.report.count(0, INNER, False)
        try:
            if self.differentiable:
                Differences(self, {name: self.given[name] for name in self.differentiable}, 1, label).require()
        except (ValueError, ArithmeticError):  # a step left the domain of a `Function` that checks its input
            self.report.count(0, INNER, False)

    def count_difference(self, order: int, is_made: bool) -> None:
        self.report.count(0, INNER, is_made)

    def wrong_gradient(self, order: int, name: str, worst: str) -> VerificationError:
        problem = f"the inner gradient by {name} that is taken at {self._derivative.line}"
        return self.report.failure(0, f"{problem} differs from finite differences. {worst}")

    def eager(self, point: Point, sweep: Sweep, *hooks: Hook, wide: bool = False, stops: Hook | None = None) -> Orders:
        sandbox, is_tracked = self._sandbox, sweep.depth > 0 or self._derivative.forward_order > 1
        with intercepting(self._interceptor), sandbox.draws.rewound():
            sandbox.hooks = (*hooks, *([stops] if stops else []))
            starts = {name: self._as_example(x, is_tracked) for name, x in point.items()}
            values = self._replayed({self._targets[name]: x for name, x in starts.items()})
            roots = {f"root {at}": values[edge] for at, edge in enumerate(self._derivative.roots) if edge in values}
            sandbox.hooks = hooks
            try:
                return self._differentiate(roots, starts, sweep)
            finally:
                sandbox.hooks = ()

    def _replayed(self, starts: dict[Edge, Var]) -> dict[Edge, Var]:
        """The value of each edge, given those of the targets."""
        values = dict(starts)
        for (node, operands, _), sources in self._steps:
            given = [
                self._moved(Var(data, None), edge, values[edge], data) if edge and edge in values else Var(data, None)
                for edge, data in zip(sources, operands)
            ]
            made = record(node.primitive, *given, **node.attrs)
            for at, value in enumerate([made] if type(made) is Var else made):
                # One target may be computed from another, and then it moves with both.
                values[node, at] = self._moved(value, (node, at), starts[node, at]) if (node, at) in starts else value
        return values

    def _moved(self, value: Var, edge: Edge, replayed: Var, data: Any = None) -> Var:
        """`value`, moved as far as `replayed` is from the logged data of the edge.

        An operand's `data` is usually that very data. It isn't if the tensor was written to under `no_grad`.
        """
        if data is self._logged[edge]:
            return replayed
        return record(add, value, record(sub, replayed, Var(self._logged[edge], None)))

    def _as_example(self, whole: np.ndarray, is_tracked: bool = False) -> Var:
        """The value that the replay sees, for an array that has a leading axis for each `vmap`."""
        data: Any = whole
        for batcher in self._batchers:
            data = Lane(batcher, Var(data, None), True)
        return Var(data, (TapeNode(()), 0) if is_tracked else None)

    def _whole(self, data: Any) -> np.ndarray:
        for batcher in reversed(self._batchers):
            data = batcher.outer_batch(Var(data, None)).data
        return data

    def _shape(self, value: Var) -> tuple[int, ...]:
        return (*(batcher.size for batcher in self._batchers), *value.shape)

    def _is_tracked(self, value: Var) -> bool:
        return value.edge is not None

    def _gradients(self, ends: list[Any], leaves: list[Any], cotangents: list[Any], is_recorded: bool) -> Any:
        seeds = [(end.edge, self._as_example(x.astype(end.dtype))) for end, x in zip(ends, cotangents)]
        found = backpropagate(seeds, {leaf.edge for leaf in leaves}, is_recorded, retain_graph=True)
        return [found.get(leaf.edge) for leaf in leaves]

    def _data(self, value: Var) -> np.ndarray:
        return self._whole(value.data)


class _ForwardReplay(_Replay):
    """A replay whose gradients come from the forward rules.

    Let `c[k]` be Taylor coefficient k of a root along the line `x + t * v`. The gradient of `c[k]` by `x` equals the
    gradient of `c[k + 1]` by `v`. So differences of each coefficient check the next one, starting from the root itself.
    """

    def _differentiate(self, outputs: dict[str, Any], leaves: dict[str, Any], sweep: Sweep) -> Orders:
        order = self._derivative.forward_order
        directions, seeds = {}, {}
        for name, leaf in leaves.items():
            direction = self.weights(f"line {name}", self._shape(leaf)).astype(FLOAT64)
            directions[name] = self._as_example(direction, is_tracked=sweep.depth > 0)
            seeds[leaf.edge] = [directions[name], *[self._as_example(np.zeros_like(direction))] * (order - 1)]
        coefficients: list[list[Any]] = [list(outputs.values())]
        if length := order - 1 + sweep.depth:
            edges = [x.edge for x in outputs.values()]
            coefficients += propagate({edge: x[:length] for edge, x in seeds.items()}, edges, length, sweep.depth > 0)

        def named(rows: Sequence[Sequence[Any]]) -> dict[str, Var]:
            return {f"{name}, term {k}": x for k, row in enumerate(rows) for name, x in zip(outputs, row) if x}

        values = {name: self._data(x) for name, x in named(coefficients[:order]).items()}
        return [values, *super()._differentiate(named(coefficients[1:]), directions, sweep)[1:]]

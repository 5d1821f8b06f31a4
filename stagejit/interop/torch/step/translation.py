"""Builds the graph of one compiled part of a step, with the lowerings that the Dynamo back end uses.

A backward pass is translated in one of two ways. If our tape mirrors PyTorch's, it becomes an inner gradient of ours,
for which the compiler picks the mode. Otherwise the operators that PyTorch's engine ran are translated like any others.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from stagejit.eager.complex_tensor import datas_of, real_tensors
from stagejit.eager.context import GradMode, enable_grad, no_grad
from stagejit.eager.dynamic import Formula
from stagejit.eager.grad import grad
from stagejit.eager.handle import read
from stagejit.eager.interception import intercepting
from stagejit.eager.tape import new_var, record
from stagejit.eager.tensor import Tensor
from stagejit.interop.torch.fallback import LeftToPyTorchError
from stagejit.interop.torch.operators import VIEWS
from stagejit.interop.torch.operators.table import cast, full
from stagejit.interop.torch.records import Ref
from stagejit.interop.torch.step.events import (
    Backward,
    Operation,
    Tracking,
    ValueCheck,
    leaves_of,
    root_of,
    tracking_of,
)
from stagejit.interop.torch.translation import Translation, overwrite, own_tensor
from stagejit.ir.graph import Constant, Graph, Value
from stagejit.ir.types import Type
from stagejit.ops.arithmetic import copy
from stagejit.stages.modes.choice import choose_modes
from stagejit.stages.modes.nodes import BackwardPass
from stagejit.tracing.records import Input


class TapesDifferError(Exception):
    """Our tape can't stand in for PyTorch's, for the reason that is the message."""


def _edges_of(tensor: Tensor) -> list[Any]:
    return [read(part).edge for part in real_tensors(tensor)]


class PartTranslation(Translation):
    """The operands that it adds are roots, and it takes each view of them itself, so that a write reaches all.

    gradients: the results of the backward passes that we take ourselves. Each is a root, however PyTorch laid it out.
    targets: the tensors by which those passes differentiate.
    blanks: the roots that are uninitialised and have no memory yet. It is shared with the other parts.
    sources: the externals that PyTorch's tape may differentiate the step's results by.
    """

    def __init__(
        self,
        gradients: Collection[Ref],
        targets: Collection[Ref],
        blanks: set[Ref],
        sources: Collection[Ref],
        may_defer: bool,
    ) -> None:
        super().__init__({}, may_defer)
        self._gradients, self._targets, self._blanks = gradients, targets, blanks
        self._places: dict[Ref, Any] = {}  # the edges of each target that isn't a leaf
        self._sources, self._leaves = sources, set[Ref]()
        self.modes: tuple[str, ...] = ()  # for the user: how each inner gradient is taken, and why
        self.made: dict[Ref, None] = {}  # the roots that it computes
        self.written: dict[Ref, None] = {}  # the roots that it writes to
        self.checks: list[tuple[ValueCheck, Any]] = []
        self.operator_count = 0
        self._line = ""  # where the step ran the backward pass that is being translated

    def root(self, ref: Ref) -> Ref:
        return root_of(ref, self._gradients)

    def can_reach(self, ref: Ref) -> bool:
        """Whether we support its dtype, and each view that leads to it."""
        while ref.view_of is not None and ref not in self._gradients:
            if ref.problem or ref.view_of.op not in VIEWS:
                return False
            ref = ref.view_of.args[0]
        return not ref.problem

    def tensor(self, ref: Ref, is_tracked: bool = False) -> Any:
        if ref in self.tensors:
            pass
        elif self.root(ref) is not ref:
            assert isinstance(ref.view_of, Operation)
            self.apply(ref.view_of, is_tracked)
        elif ref in self._blanks:
            self.tensors[ref], self.made[ref] = full(0, self.type_of(ref)), None
            self._blanks.remove(ref)
        else:
            self._add_operand(ref, False)
        return self.tensors[ref]

    def distinct(self, data: Any) -> Any:
        """A constant that becomes a leaf is made an input of the graph, so that its gradients get a choice of mode."""
        if isinstance(data, np.ndarray | np.generic | Constant):
            array = np.array(data.array if isinstance(data, Constant) else data, order="C")
            data = self.builder.input(Type(array.dtype, array.shape))
            self.inputs.append(Input(None, formula=Formula(np.asarray, (array,))))
        return super().distinct(data)

    def _give_own_place(self, ref: Ref) -> None:
        """A lowering may return its operand, as that of `clone` does, where PyTorch makes a new place on the tape.

        That matters if a gradient is taken by the result, or if the result would pass for a leaf.
        """
        tensor = self.tensors[ref]
        if tensor.requires_grad and (ref in self._targets or tensor.is_leaf):
            for part in real_tensors(tensor):
                part._var = record(copy, read(part))
            self._places[ref] = _edges_of(tensor)

    def _in_graph(self, backward: BackwardPass) -> BackwardPass:
        backward = super()._in_graph(backward)
        self.builder.origin = self.builder.origin._replace(line=self._line)
        return backward

    def mirror(self, tracking: Mapping[Ref, Tracking]) -> None:
        """Gives each tensor the place on our tape that it has on PyTorch's, or raises if it has another."""
        for ref, expected in tracking.items():
            tensor = self.tensor(ref, True)
            if ref in self._sources and expected is Tracking.COMPUTED:
                expected = Tracking.LEAF  # its history lies outside the step
            if expected is Tracking.LEAF and not tensor.requires_grad:
                self._make_leaf(ref)
            elif expected is Tracking.NONE and tensor.requires_grad and tensor.is_leaf:
                tensor.requires_grad_(False)
            if tracking_of(tensor) is not expected:
                raise TapesDifferError("a gradient passes through code that runs in PyTorch")

    def _make_leaf(self, ref: Ref) -> None:
        if ref in self._leaves or (ref in self._sources and ref in self.written):
            raise TapesDifferError("it makes a tensor require grad again, or after writing to it")
        self._leaves.add(ref)
        tensor = self.tensors[ref]
        # A source gets a second input, since what was computed from the first has no gradient.
        if ref in self._sources and ref.dtype.is_complex:
            for part, data in zip(real_tensors(tensor), datas_of(self._new_input(self.refs.index(ref), ref, True))):
                part._var = new_var((data, None))
        elif ref in self._sources:
            dtype, shape = self.type_of(ref)
            tensor._var = self._input(self.refs.index(ref), np.empty((), dtype), shape, ref, tensor)
        tensor.requires_grad_()

    def graph(self, outputs: Sequence[Value]) -> Graph:
        sources = [value for value, each in zip(self.builder.inputs, self.inputs) if each.requires_grad]
        with intercepting(None):
            graph, self.modes = choose_modes(super().graph(outputs), sources)
        return graph

    def apply(self, operation: Operation, is_tracked: bool) -> None:
        """Translates one operator. `is_tracked` says that a later backward pass of ours may go through it."""
        for ref in operation.operands:
            self.tensor(ref, is_tracked)
        if is_tracked:
            self.mirror(operation.tracking)
        if operation.is_view and operation.result is None:
            return
        self.require_writable(operation.written)
        before = self._datas(operation.written)
        try:
            with GradMode(is_tracked and operation.grad_enabled):
                self._apply(operation)
                for ref in leaves_of(operation.result, Ref) if is_tracked and operation.grad_enabled else ():
                    self._give_own_place(ref)
        except Exception as error:
            if any(map(operator.is_not, self._datas(operation.written), before)):
                raise
            raise LeftToPyTorchError(str(error).partition("\n")[0] or type(error).__name__) from None
        if not operation.is_view:
            self.operator_count += 1
            self.written |= dict.fromkeys(map(self.root, operation.written))
            self.made |= dict.fromkeys(x for x in leaves_of(operation.result, Ref) if x not in operation.written)

    def _datas(self, refs: Sequence[Ref]) -> list[Any]:
        return [data for ref in refs for data in datas_of(self.tensors[ref])]

    def add_check(self, check: ValueCheck) -> None:
        self.checks.append((check, self.value_of(self.tensor(check.ref))))

    def add_backward(self, backward: Backward, new: Collection[Ref]) -> None:
        """`new` has the gradients that the pass made. It may also return a tensor that it was given."""
        self.mirror(backward.tracking)
        self._line = backward.line
        if not (wanted := [x for x in backward.gradients if x.is_added or x.result in new]):
            return
        outputs = [self.tensors[ref] for ref in backward.outputs]
        cotangents = [None if ref is None else self.tensors[ref] for ref in backward.cotangents]
        targets = [self.tensors[x.target] for x in wanted]
        if any(not x.is_leaf and _edges_of(x) != self._places.get(y.target) for x, y in zip(targets, wanted)):
            raise TapesDifferError("it takes a gradient by a view whose base has been written to")
        found = grad(
            outputs, targets, cotangents, retain_graph=True, create_graph=backward.create_graph, allow_unused=True
        )
        for (_, ref, is_added), gradient in zip(wanted, found):
            type = self.type_of(ref)
            # Where PyTorch gives zeros, our rules may give no gradient at all.
            gradient = full(0, type) if gradient is None else cast(gradient, type.dtype)
            if is_added:
                self.require_writable([ref])
                with no_grad():
                    overwrite(self.tensor(ref), self.tensor(ref) + gradient)
                self.written[self.root(ref)] = None
            else:
                self.tensors[ref], self.made[ref] = own_tensor(gradient), None
                with enable_grad():
                    self._give_own_place(ref)

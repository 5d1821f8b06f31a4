"""Turns the description and the data of a file into traces. A file may come from anyone, so each field is checked."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stagejit.closure.compile import checked_options
from stagejit.closure.signature import ArrayKind, Signature
from stagejit.eager.dynamic import Argument, Formula
from stagejit.eager.handle import Step
from stagejit.eager.tensor import Tensor
from stagejit.ir.graph import Constant, Value
from stagejit.ir.primitive import Family
from stagejit.ir.sizes import symbols_in
from stagejit.ir.types import Type
from stagejit.saving.contents import FileContents, SavedTrace
from stagejit.saving.fields import index, integer, item, named, record, require, row, rows, tagged, typed, within
from stagejit.saving.graphs import check_type, read_graph, read_operation
from stagejit.saving.literals import read_dtype, read_literal, read_shape, read_size
from stagejit.saving.nesting import NamedTuples, read_tree
from stagejit.saving.vocabulary import FUNCTIONS, NUMBER_TYPES
from stagejit.tracing import effects
from stagejit.tracing.records import Computed, Input, Result, Traced
from stagejit.trees import unflatten

_FILE_FIELDS = ("nderivs", "optimize", "backend", "ndarrays", "arrays", "tensors", "traces")
_TRACE_FIELDS = (
    *("arguments", "grad_enabled", "captured", "graph", "sources", "results", "formulas", "assumptions", "checks"),
    *("updates", "views", "started", "grads_read", "grads_written", "gradients", "sameness", "runs_backward"),
    *("computed", "reshaped", "new_leaves"),
)
_MOST_DERIVATIVES = 1024


def _arrays(table: Any, data: memoryview) -> list[Constant]:
    arrays, start = [], 0
    for name, shape in rows(table, 2):
        type = check_type(Type(read_dtype(name), read_shape(shape, 0)))
        require(start + type.nbytes <= len(data), "they need more data than there is")
        flat = np.frombuffer(data[start : start + type.nbytes], type.dtype.newbyteorder("<"))
        require(name != "bool" or flat.view(np.uint8).max(initial=0) <= 1, "a bool is neither 0 nor 1")
        arrays.append(Constant(flat.astype(type.dtype).reshape(type.shape).view(type.dtype)))
        start += type.nbytes
    require(start == len(data), "they leave data unused")
    return arrays


def _tensors(table: Any, arrays: list[Constant]) -> list[Tensor]:
    tensors = []
    for number, requires_grad, _ in rows(table, 3):
        array = item(number, arrays).array
        require(array.dtype.kind == "f" or not typed(requires_grad, bool), "only floats can require grad")
        tensors.append(Tensor(array, requires_grad=typed(requires_grad, bool)))
    for tensor, (_, _, grad) in zip(tensors, table):
        if grad is not None:
            tensor._grad = item(grad, tensors)
            require(ArrayKind.of(tensor).type == ArrayKind.of(tensors[grad]).type, "a .grad has another type")
    return tensors


class _TraceReader:
    """Reads one trace. Its operands are the arrays among the arguments, followed by the captured tensors."""

    def __init__(self, value: Any, arrays: list[Constant], tensors: list[Tensor], classes: NamedTuples) -> None:
        self._fields = record(value, _TRACE_FIELDS)
        self._arrays, self._tensors, self._classes = arrays, tensors, classes
        self._graph, self._symbols = read_graph(value["graph"], arrays)
        self._kinds: list[ArrayKind] = []
        self._numbers: set[int] = set()
        self._formulas: list[Formula] = []

    def read(self) -> SavedTrace:
        fields = self._fields
        with within("sources"):
            self._read_kinds()
        with within("arguments"):
            signature = self._signature()
        with within("formulas"):
            for name, operands in rows(fields["formulas"], 2):
                self._formulas.append(self._formula(name, typed(operands, list)))
        found = self._effects()
        with within("captured"):
            captured = self._captured(len(signature.arrays), [x for x in found if type(x) is effects.ReadGrad])
        leaves: list[Any] = []
        with within("results"):
            tree = read_tree(fields["results"], lambda leaf: leaves.append(self._result_leaf(leaf)), self._classes)
        traced = Traced(
            graph=self._graph,
            inputs=tuple(self._input(*each) for each in zip(fields["sources"], self._graph.inputs)),
            captured=captured,
            shapes=tuple(kind.type.shape for kind in self._kinds),
            numbers=frozenset(self._numbers),
            tree=tree,
            leaves=tuple(leaves),
            effects=tuple(found),
        )
        return SavedTrace(signature, traced)

    def _effects(self) -> list[effects.Effect]:
        fields = self._fields
        decodings: dict[str, Callable[[Any], effects.Effect]] = {
            "assumptions": lambda x: self._assumption(*row(x, 3)),
            "computed": lambda x: effects.Computation(typed(self._term(x), Formula)),
            "checks": lambda x: self._check(*row(x, 3)),
            "updates": lambda x: self._update(*row(x, 3)),
            "views": lambda x: self._view(*row(x, 4)),
            "started": lambda x: effects.RequireGrad(self._tensor(x)),
            "reshaped": lambda x: effects.ContiguousOperand(index(x, self._kinds)),
            "new_leaves": self._new_leaf,
            "grads_read": lambda x: self._grad_read(*row(x, 2)),
            "grads_written": lambda x: self._grad_written(*row(x, 2)),
            "gradients": lambda x: self._gradient(*row(x, 2)),
        }
        found: list[effects.Effect] = []
        for name, decode in decodings.items():
            with within(name):
                found += map(decode, typed(fields[name], list))
        shared = [x for x in found if type(x) is effects.SharedView]
        views = {x.view for x in shared}
        require(len(views) == len(shared), "a result is made a view twice")
        require(views.isdisjoint(x.source for x in shared), "a view is the source of a view")
        if typed(fields["runs_backward"], bool):
            found.append(effects.RunsBackward())
        if fields["gradients"]:
            found.append(self._same_tensors())
        else:
            require(fields["sameness"] is None, "sameness is given without an inner backward pass")
        return found

    # Operands

    def _read_kinds(self) -> None:
        for source, value in zip(row(self._fields["sources"], len(self._graph.inputs)), self._graph.inputs):
            if tagged(source)[0] == "number":
                require(not value.shape, "a number must have no axes")
                continue
            require(source[0] == "operand", "an input must be an operand or a number")
            operand, requires_grad = row(source[1], 2)
            require(not typed(requires_grad, bool) or value.dtype.kind == "f", "only floats can require grad")
            if integer(operand, 0, len(self._kinds)) == len(self._kinds):
                self._kinds.append(ArrayKind(True, value.type, requires_grad))
            require(self._kinds[operand].type == value.type, "an operand has two types")

    def _signature(self) -> Signature:
        leaves: list[Any] = []
        operands = iter(range(len(self._kinds)))

        def on_leaf(leaf: Any) -> None:
            match leaf:
                case ["array", "tensor" | "ndarray" as which]:
                    at = next(operands, -1)
                    require(at >= 0, "there are more arrays than operands")
                    require(which == "tensor" or not self._kinds[at].requires_grad, "an ndarray can't require grad")
                    self._kinds[at] = self._kinds[at]._replace(is_tensor=which == "tensor")
                    leaves.append(self._kinds[at].stand_in())
                case ["number", name]:
                    self._numbers.add(len(leaves))
                    leaves.append(named(name, NUMBER_TYPES, "type")(0))
                case _:
                    leaves.append(read_literal(leaf))
                    require(type(leaves[-1]) is not tuple, "a tuple is no leaf")

        tree = read_tree(self._fields["arguments"], on_leaf, self._classes)
        call = unflatten(tree, iter(leaves))
        require(type(call) is tuple and list(map(type, call)) == [tuple, dict], "they must be a tuple and a dict")
        return Signature.of(*call)._replace(grad_enabled=typed(self._fields["grad_enabled"], bool))

    def _captured(self, arguments: int, grads_read: list[effects.ReadGrad]) -> tuple[Any, ...]:
        grads, captured = {x.grad for x in grads_read if x.grad is not None}, []
        require(min(grads, default=arguments) >= arguments, "a .grad that is read must be captured")
        for at, number in enumerate(row(self._fields["captured"], len(self._kinds) - arguments), arguments):
            kind = self._kinds[at]
            require((number is None) == (at in grads), "each must be either a tensor or a .grad")
            require(not symbols_in(kind.type.shape), "one has a symbolic size")
            captured.append(kind.stand_in() if number is None else item(number, self._tensors))
            require(ArrayKind.of(captured[-1]).type == kind.type, "one differs in type from the graph's input")
        return tuple(captured)

    def _tensor(self, value: Any) -> int:
        require(item(value, self._kinds).is_tensor, "an operand must be a tensor")
        return value

    def _same_tensors(self) -> effects.SameTensors:
        with within("sameness"):
            groups = row(self._fields["sameness"], len(self._kinds))
            return effects.SameTensors([integer(first, 0, at) for at, first in enumerate(groups)])

    # Formulas, all of which give a number

    def _formula(self, name: Any, operands: list[Any]) -> Formula:
        function = named(name, FUNCTIONS, "function")
        require(len(operands) in function.operands, f"{name} does not take {len(operands)} operand(s)")
        if name == "same_type":
            return Formula(function, (self._term(operands[0]), typed(read_literal(operands[1]), type)))
        return Formula(function, tuple(map(self._term, operands)))

    def _term(self, value: Any) -> Any:
        match value:
            case ["formula", number]:
                return item(number, self._formulas)
            case ["argument", leaf]:
                require(typed(leaf, int) in self._numbers, "a formula reads an argument that is no run-time number")
                return Argument(leaf)
            case ["size", size]:
                return read_size(size, self._symbols)
        number = read_literal(value)
        require(isinstance(number, int | float | complex | np.generic), "a formula takes only numbers")
        return number

    def _input(self, source: Any, value: Value) -> Input:
        if source[0] == "operand":
            return Input(*source[1])
        return Input(None, formula=Formula(np.array, (self._term(source[1]), value.dtype)))

    def _assumption(self, term: Any, holds: Any, line: Any) -> effects.Assumption:
        return effects.Assumption(typed(self._term(term), Formula), typed(holds, bool), typed(line, str))

    # What leaves the graph

    def _result(self, value: Any) -> Result:
        tag, position = tagged(value)
        require(tag in ("operand", "output"), "a result must be an operand or an output")
        return Result(tag == "operand", index(position, self._kinds if tag == "operand" else self._graph.outputs))

    def _type(self, result: Result) -> Type:
        return self._kinds[result.position].type if result.is_operand else self._graph.outputs[result.position].type

    def _result_leaf(self, value: Any) -> Any:
        match value:
            case ["operand" | "output", _]:
                return self._result(value)
            case ["computed", term]:
                return Computed(self._term(term))
        return read_literal(value)

    def _new_leaf(self, value: Any) -> effects.NewLeaf:
        require(self._type(result := self._result(value)).dtype.kind == "f", "only floats can require grad")
        return effects.NewLeaf(result)

    def _check(self, output: Any, array: Any, line: Any) -> effects.CheckedValue:
        expected = item(array, self._arrays)
        require(item(output, self._graph.outputs).type == expected.type, "the expected value has another type")
        return effects.CheckedValue(output, expected.array, typed(line, str))

    def _update(self, operand: Any, output: Any, recorded: Any) -> effects.Update:
        require(item(operand, self._kinds).type == item(output, self._graph.outputs).type, "one changes a type")
        return effects.Update(operand, output, typed(recorded, bool))

    def _view(self, view: Any, source: Any, operations: Any, detached: Any) -> effects.SharedView:
        view, source, steps = self._result(view), self._result(source), []
        value = Value(self._type(source))
        for name, attrs in rows(operations, 2):
            primitive, attrs = read_operation(name, attrs, [value], self._symbols)
            require(primitive.family is Family.VIEW, f"{name} makes no view")
            steps.append(Step(primitive, attrs, value.shape))
            value = Value(check_type(primitive.infer(value, **attrs)))
        require(not view.is_operand and value.type == self._type(view), "the steps do not lead to the view")
        return effects.SharedView(view, source, tuple(steps), typed(detached, bool))

    def _grad_read(self, owner: Any, grad: Any) -> effects.ReadGrad:
        owner = self._tensor(owner)
        return effects.ReadGrad(owner, None if grad is None else integer(grad, owner + 1, len(self._kinds) - 1))

    def _grad_written(self, owner: Any, grad: Any) -> effects.FilledGrad:
        type, result = self._kinds[self._tensor(owner)].type, None if grad is None else self._result(grad)
        require(result is None or self._type(result) == type, "a .grad has another type")
        return effects.FilledGrad(owner, result)

    def _gradient(self, reached: Any, targets: Any) -> effects.InnerGradient:
        def operands(value: Any) -> frozenset[int]:
            require(all(item(x, self._kinds).requires_grad for x in typed(value, list)), "one must require grad")
            return frozenset(value)

        require(targets != [], "one has no target")
        return effects.InnerGradient(operands(reached), None if targets is None else operands(targets))


def read_contents(
    description: Any, data: memoryview, backend: str | None
) -> tuple[FileContents, list[Tensor], NamedTuples]:
    """Also gives the file's tensors and its named tuple classes. `backend`, if given, replaces the saved one."""
    fields = record({"ndarrays": False} | typed(description, dict), _FILE_FIELDS)
    with within("options"):
        nderivs = None if fields["nderivs"] is None else integer(fields["nderivs"], 0, _MOST_DERIVATIVES)
        saved_backend = None if fields["backend"] is None else typed(fields["backend"], str)
        optimize, ndarrays = typed(fields["optimize"], bool), typed(fields["ndarrays"], bool)
        options = checked_options(nderivs, optimize, backend or saved_backend, ndarrays)
    with within("arrays"):
        arrays = _arrays(fields["arrays"], data)
    with within("tensors"):
        tensors = _tensors(fields["tensors"], arrays)
    classes: NamedTuples = {}
    traces = []
    for position, value in enumerate(typed(fields["traces"], list)):
        with within(f"trace {position}"):
            traces.append(_TraceReader(value, arrays, tensors, classes).read())
    require(traces, "it holds no trace")
    return FileContents(options, traces), tensors, classes

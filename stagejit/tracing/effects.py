"""Effects: all that a call of a traced function assumes or does, apart from evaluating its graph.

Each kind of effect is one class, which holds both its guard and its commit. Most of its methods don't run on a cache
hit. They run once, and write the lines of the function that does run there (see `ReplayCode`).

To add an effect, write its class here and record it in `Outputs.effects`. A plain call then honours it. Every other
consumer of a trace (`vmap`, an enclosing trace, `sj.save`, `to_jax`, adapting to other `requires_grad` flags) lists
the classes that it accepts, and so refuses the new one until it is added to that list.

Effects are replayed in the order in which their classes are defined.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from stagejit.eager.context import GradMode
from stagejit.eager.dynamic import Formula
from stagejit.eager.engine import history
from stagejit.eager.handle import Step, is_contiguous, read, share, steps_copy, write
from stagejit.eager.interception import INTERCEPTOR, Interceptor, Rewindable
from stagejit.eager.tape import Edge, Leaf, Var, with_data
from stagejit.eager.tensor import Tensor, wrap
from stagejit.ir.graph import Value
from stagejit.ir.sizes import substitute
from stagejit.ops.shaping import reshape
from stagejit.tracing.draws import write_state

if TYPE_CHECKING:
    from stagejit.tracing.records import Result

GRADIENT_LEAVES_TRACE = "an inner backward pass goes on through the history of an input"

Edges = Sequence[Edge | None]  # each operand's place on the tape, or None if it doesn't require grad


class ReplayCode(Protocol):
    """The source of the function that replays a trace, while it is being written. Each `str` is a Python expression."""

    def constant(self, value: Any) -> str:
        """The name by which the code can refer to `value`."""

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        """A call of `function`."""

    def line(self, text: str) -> None:
        """Appends a statement."""

    def uninterrupted(self, statement: str) -> None:
        """Appends a statement that is harmless to repeat. Ctrl-C can't separate those of one class of effect."""

    def miss_if(self, condition: str, reason: str) -> None:
        """Makes the call a cache miss if `condition` holds."""

    def undo_on_miss(self, get_state: Callable[[], Any], set_state: Callable[[Any], None]) -> None:
        """Has some state read just before the graph's inputs are made, and put back if the call then gives up."""

    def operand(self, position: int) -> str:
        """An operand: a tensor, or an ndarray argument."""

    def grad_differs(self, position: int, grad: int | None) -> str:
        """Whether an operand's `.grad` is other than the operand `grad`, or than None."""

    def edges(self) -> str:
        """The `Edges` of the operands when the call began."""

    def sizes(self) -> str:
        """The tuple of the values of the symbolic sizes."""

    def formula(self, formula: Any) -> str:
        """The value of a formula of sizes and number arguments. The call misses if computing it raises."""

    def read_again(self, position: int) -> None:
        """Tells the replay that an operand has begun to require grad."""

    def output_array(self, index: int) -> str:
        """The array of one of the graph's outputs. It is available from `Effect.check` on."""

    def output(self, index: int) -> str:
        """One of the graph's outputs as a `Var` on the tape. It is available in `Effect.commit`."""

    def result(self, result: Result | None) -> str:
        """A tensor that leaves the call. It is available in `Effect.commit`."""


class Precondition(NamedTuple):
    """A condition on the operands without which no graph gives eager's answer, so that tracing again wouldn't help."""

    reason: str
    is_broken: Callable[[Sequence[Any], Edges], bool]  # takes the operands and their edges


class Effect:
    """A replay goes through the methods below in order, each for all effects. Only `prepare` and `commit` may change
    anything, and by then the call can no longer miss.
    """

    description: ClassVar[str]  # completes "the function ...", for the message of a consumer that refuses it
    rank: ClassVar[int]
    _ranks = itertools.count()

    def __init_subclass__(cls) -> None:
        cls.rank = next(Effect._ranks)
        cls.description = vars(cls).get("description", f"has the effect {cls.__name__}")

    @property
    def written(self) -> int | None:
        """The operand whose data, `.grad` or `.requires_grad` it changes, if any."""
        return None

    def guard(self, code: ReplayCode) -> None:
        """Writes the checks that can be made before the graph runs."""

    def preconditions(self) -> Iterable[Precondition]:
        """A call that breaks one of these runs eagerly, or raises if there is no Python function to run."""
        return ()

    def check(self, code: ReplayCode) -> None:
        """Writes the checks that need the graph's outputs."""

    def prepare(self, code: ReplayCode) -> None:
        """Writes the changes that must be made before the call is recorded on the tape."""

    def pass_on(self, trace: Interceptor, operands: Sequence[Var], outputs: Sequence[Var]) -> None:
        """Runs when the graph has been inlined into an enclosing `trace`, and tells that what it must guard in turn.

        Writes to tensors and comparisons of sizes need nothing here, since a trace sees those by itself.
        """

    def commit(self, code: ReplayCode) -> None:
        """Writes the changes that the call makes."""


# What a call assumes


@dataclass(frozen=True)
class ReadGrad(Effect):
    """The function read an operand's `.grad`, and found None or the tensor that is the captured operand `grad`."""

    operand: int
    grad: int | None

    description = "reads the .grad of an argument or a captured tensor"

    def guard(self, code: ReplayCode) -> None:
        code.miss_if(code.grad_differs(self.operand, self.grad), "a .grad was set or cleared")


@dataclass(frozen=True)
class Assumption(Effect):
    """The outcome of a comparison of symbolic sizes or run-time numbers, made at the user's `line`."""

    formula: Formula
    holds: bool
    line: str

    description = "compares a size or a number that changes from call to call"

    def guard(self, code: ReplayCode) -> None:
        reason = f"the comparison of a size or a number at {self.line} came out the other way"
        code.miss_if(f"{'not ' * self.holds}{code.formula(self.formula)}", reason)


@dataclass(frozen=True)
class Computation(Effect):
    """Arithmetic on sizes and numbers. Each call repeats it even if its result is unused, because it may raise."""

    formula: Formula

    description = "computes with a size or a number that changes from call to call"

    def guard(self, code: ReplayCode) -> None:
        code.formula(self.formula)


@dataclass(frozen=True)
class RunsBackward(Effect):
    """The function runs a backward pass or asks what requires grad, so its graph holds for no other such flags.

    It needs no guard of its own, because the flags are part of the signature.
    """

    description = "takes a gradient, or asks what requires grad"


@dataclass(frozen=True)
class SameTensors(Effect):
    """Which operands were one and the same tensor. An inner gradient by such a tensor sums over all of its uses."""

    groups: list[int]  # as `sameness` gives them

    description = "takes a gradient by an argument or a captured tensor"

    def guard(self, code: ReplayCode) -> None:
        reason = "the inputs that are the same tensor changed, which an inner sj.grad can see"
        code.miss_if(f"{code.call(sameness, code.edges())} != {code.constant(self.groups)}", reason)


def sameness(edges: Sequence[Edge | int | None]) -> list[int]:
    """For each operand, the position of the first one that has the same place on the tape."""
    first: dict[Edge | int | None, int] = {}
    return [first.setdefault(edge, position) for position, edge in enumerate(edges)]


@dataclass(frozen=True)
class InnerGradient(Effect):
    """A backward pass inside the function. It visited the `reached` operands, for the gradient by `targets`.

    `targets` is None for `backward()`, which is after the gradient by every leaf. The graph's copy of the pass stops
    at the operands, whereas an eager pass would go on through whatever they were computed from.
    """

    reached: frozenset[int]
    targets: frozenset[int] | None

    description = "takes a gradient by an argument or a captured tensor"

    def preconditions(self) -> Iterable[Precondition]:
        yield Precondition(GRADIENT_LEAVES_TRACE, lambda _operands, edges: self.leaves_trace(edges))

    def leaves_trace(self, edges: Edges) -> bool:
        """Whether an eager pass would go on through an operand's history, and find one of its targets there."""
        roots = [edge for index in self.reached if (edge := edges[index])]
        if self.targets is None:
            return not all(isinstance(node, Leaf) for node, _ in roots)
        targets = {edge for index in self.targets if (edge := edges[index])}
        earlier = history(roots, min(node.order for node, _ in targets))
        if any(edge in targets for node in earlier for edge in node.edges):
            return True
        # One result of a compiled call may be computed from another, although the tape has no edge between them.
        feeding = {(node, index) for node, index in targets if index in node.feeding}
        onward = [*roots, *(edge for node in earlier for edge in node.edges if edge)]
        return any(edge[0] is target[0] and edge != target for edge in onward for target in feeding)

    def pass_on(self, trace: Interceptor, operands: Sequence[Var], outputs: Sequence[Var]) -> None:
        roots = [edge for index in self.reached if (edge := operands[index].edge)]
        targets = None if self.targets is None else {edge for index in self.targets if (edge := operands[index].edge)}
        trace.note_backward(history(roots), targets)


@dataclass(frozen=True)
class ContiguousOperand(Effect):
    """The function may write to an operand through a reshape, which in NumPy is a view only for some strides."""

    operand: int

    description = "writes to an argument or a captured tensor"

    def preconditions(self) -> Iterable[Precondition]:
        yield Precondition("it writes to a reshape of a strided input, which NumPy may copy", self._is_strided)

    def _is_strided(self, operands: Sequence[Any], _edges: Edges) -> bool:
        operand = operands[self.operand]
        return not (is_contiguous(operand) if isinstance(operand, Tensor) else operand.flags.c_contiguous)

    def pass_on(self, trace: Interceptor, operands: Sequence[Var], outputs: Sequence[Var]) -> None:
        # A trace finds this effect by looking for reshapes of its operands, and may not look inside the inlined graph.
        data = operands[self.operand].data
        trace(reshape, data, shape=(math.prod(data.shape),))


@dataclass(frozen=True, eq=False)
class CheckedValue(Effect):
    """Python read a tensor's value at `line`, as an `if` does. The trace holds only while that output is `expected`."""

    output: int
    expected: np.ndarray
    line: str

    description = "reads a tensor's value in Python"

    def check(self, code: ReplayCode) -> None:
        differs = f"{code.output_array(self.output)}.tobytes() != {code.constant(self.expected.tobytes())}"
        code.miss_if(differs, f"the value that Python asked for at {self.line} changed")

    def pass_on(self, trace: Interceptor, operands: Sequence[Var], outputs: Sequence[Var]) -> None:
        if isinstance(value := outputs[self.output].data, Value):
            trace.observe(value)


# What a call changes


@dataclass(frozen=True)
class Draws(Effect):
    """Some of the graph's inputs are drawn from `generator`. A call that gives up afterwards must rewind it."""

    generator: Rewindable

    description = "draws random numbers"

    def guard(self, code: ReplayCode) -> None:
        code.undo_on_miss(self.generator.get_state, self.generator.set_state)


@dataclass(frozen=True)
class AdvancesGenerator(Effect):
    """The graph itself draws from `generator`, and one of its outputs is the state that this leaves it in."""

    generator: Rewindable
    output: int

    description = "draws random numbers in a while_loop or a cond"

    def commit(self, code: ReplayCode) -> None:
        code.line(code.call(write_state, code.constant(self.generator), code.output_array(self.output)))


@dataclass(frozen=True)
class RequireGrad(Effect):
    """The function calls `requires_grad_()` on an operand."""

    operand: int

    description = "makes an argument or a captured tensor require grad"

    @property
    def written(self) -> int:
        return self.operand

    def prepare(self, code: ReplayCode) -> None:
        code.line(f"{code.operand(self.operand)}.requires_grad_()")
        code.read_again(self.operand)


@dataclass(frozen=True)
class Update(Effect):
    """The function writes to an operand in place, and leaves one of the graph's outputs there."""

    operand: int
    output: int
    recorded: bool  # whether the write is on the tape, which one that is made under `no_grad` is not

    description = "writes to an argument or a captured tensor"

    @property
    def written(self) -> int:
        return self.operand

    def preconditions(self) -> Iterable[Precondition]:
        if self.recorded:
            yield Precondition("the function writes to a leaf that requires grad", self._writes_to_leaf)

    def _writes_to_leaf(self, operands: Sequence[Any], edges: Edges) -> bool:
        if edges[self.operand] is None:
            return False
        target = operands[self.operand]
        edge = read(target if target._sharing is None or target._sharing.base is None else target._sharing.base).edge
        return edge is not None and type(edge[0]) is Leaf

    def commit(self, code: ReplayCode) -> None:
        # Ctrl-C must not leave a model half updated.
        code.uninterrupted(code.call(_update, code.operand(self.operand), code.output(self.output), str(self.recorded)))


def _update(target: Any, new: Var, recorded: bool) -> None:
    # An optimiser's step makes dozens of unrecorded updates, so those are spared a change of grad mode.
    if not recorded and isinstance(target, Tensor) and not (target._sharing or INTERCEPTOR.get()):
        target._var = with_data(target._var, new.data)
        return
    with GradMode(recorded):
        if isinstance(target, Tensor):
            write(target, new)
        else:
            target[...] = wrap(new)


@dataclass(frozen=True)
class SharedView(Effect):
    """The result `view` is a view of `source`, taken by `steps`, so each must go on seeing writes to the other."""

    view: Result
    source: Result
    steps: tuple[Step, ...]
    detached: bool

    description = "returns a view of an argument, of a captured tensor or of another result"

    def commit(self, code: ReplayCode) -> None:
        code.line(code.call(self._share, code.result(self.view), code.result(self.source), code.sizes()))

    def _share(self, view: Tensor, source: Any, sizes: tuple[int, ...]) -> None:
        if isinstance(source, Tensor):
            read(source)
            steps = substitute(self.steps, sizes) if sizes else self.steps
            if not steps_copy(source, steps):
                share(view, source, steps, self.detached)


@dataclass(frozen=True, eq=False)
class SetFlag(Effect):
    """The function sets a boolean attribute that it also reads, as `model.eval()` does."""

    holder: Any
    name: str
    value: bool

    description = "sets a flag"

    def commit(self, code: ReplayCode) -> None:
        code.line(code.call(setattr, code.constant(self.holder), code.constant(self.name), repr(self.value)))


@dataclass(frozen=True)
class NewLeaf(Effect):
    """A result is a leaf that the function made, such as a new parameter from a functional optimiser."""

    result: Result

    description = "makes a result require grad"

    def commit(self, code: ReplayCode) -> None:
        code.line(f"{code.result(self.result)}.requires_grad_()")


@dataclass(frozen=True)
class FilledGrad(Effect):
    """The function sets an operand's `.grad` to a result or to None, by assignment or by `backward()`."""

    operand: int
    grad: Result | None

    description = "sets the .grad of an argument or a captured tensor"

    @property
    def written(self) -> int:
        return self.operand

    def commit(self, code: ReplayCode) -> None:
        code.line(f"{code.operand(self.operand)}._grad = {code.result(self.grad)}")


# The effects that only say for which sizes and numbers a trace holds. The guards settle them before the graph runs.
SIZE_GUARDS = (Assumption, Computation)


def written_and_shared(operands: Sequence[Any], written: Sequence[int]) -> bool:
    """Whether a write to one of the `written` operands would be seen through another operand."""
    owners = [id(x._sharing.storage if isinstance(x, Tensor) and x._sharing else x) for x in operands]
    if len(set(owners)) < len(owners) and any(owners.count(owners[i]) > 1 for i in written):
        return True
    arrays = [j for j, x in enumerate(operands) if isinstance(x, np.ndarray)]
    targets = set(arrays).intersection(written) if len(arrays) > 1 else ()
    return any(np.may_share_memory(operands[i], operands[j]) for i in targets for j in arrays if j != i)


def preconditions_of(effects: Sequence[Effect]) -> list[Precondition]:
    """Those of each effect, and one that all writes share: the graph takes its inputs to be separate arrays."""
    found = [each for effect in effects for each in effect.preconditions()]
    if written := [effect.written for effect in effects if effect.written is not None]:
        reason = "an input that the function changes shares its data with another input"
        found.append(Precondition(reason, lambda operands, _edges: written_and_shared(operands, written)))
    return found

"""Generates the backward of a stage's `autograd.Function`. `convention.py` defines the terms used here.

The generated `backward` finds out which cotangents have arrived and which gradients the engine needs, and dispatches
on that to a *step*: a generated function that runs one variant of the next stage and hands on its gradients. A step is
written on first use, by running the backward pass that all tapes share, `pull_back`, on expressions instead of values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from stagejit.closure.compiled_stage import CompiledVariant
from stagejit.closure.pull_back import pull_back
from stagejit.interop.torch.convention import CallingConvention, HiddenOutput, SlotForm
from stagejit.interop.torch.pending_cotangents import (
    Contribution,
    TermKinds,
    as_tensor,
    contribute,
    contribute_recorded,
    contribution_of,
    current_pass,
    terms_of,
)
from stagejit.interop.torch.prologue import hide_from_dynamo
from stagejit.interop.torch.pruning import Pruner, exactly_needed
from stagejit.interop.torch.unusual_cotangents import in_forward_mode, pull_back_unusual
from stagejit.ir.sizes import estimate
from stagejit.source import Source, listed

# Saved arrays smaller than this in all aren't worth releasing after the backward pass. They are freed with the node.
_WORTH_RELEASING_BYTES = 4096
_MOST_SLOW_STEPS = 64  # each batch size has a step of its own, so their cache is bounded
_STEP_PARAMETERS = "state, saved, direct, contributions"


class _PassKind(NamedTuple):
    """Which cotangents a backward pass has brought. With the gradients that it needs, this selects a step."""

    is_recorded: bool
    direct: tuple[bool | None, ...]  # for each output tensor: None without a cotangent, or whether that requires grad
    contributed: tuple[TermKinds, ...]  # for each contribution to the cotangents of the hidden outputs


class _Batch(NamedTuple):
    """What selects the batched copy of a stage, for a pass whose cotangents have a leading batch axis."""

    size: int
    symbolic_sizes: tuple[int, ...]  # the values of those of the stage itself


class _Operand(NamedTuple):
    """The expressions by which a step reads one value, as an array, as a tensor, or as both."""

    array: str | None
    tensor: str | None
    hidden: HiddenOutput | None = None
    requires_grad: bool = False  # it is set for the terms of cotangents only


class Backward:
    """`make_function` is `StageFunction`. It is passed in because each of the two classes makes the other."""

    def __init__(self, convention: CallingConvention, make_function: Callable[..., Any]) -> None:
        self._convention, self._make_function, self._stage = convention, make_function, convention.compiled.stage
        # For each tensor that the Function takes, whether PyTorch's node has an edge for it.
        self._has_edge = [self._stage.requires_grad[slot] for slot in convention.tensor_inputs]
        self._has_edge += [True] * convention.producer_count
        self._steps: dict[Any, Callable[..., Any]] = {}
        self._slow_steps: dict[Any, Callable[..., Any]] = {}

    def function(self) -> Callable[..., Any]:
        convention = self._convention
        names = [f"g{position}" for position in range(len(convention.tensor_outputs))]
        source = Source("backward", ", ".join(["ctx", *names, *["_"] * convention.has_hidden_outputs]))
        source.line("state, contributions, kinds = ctx.state, (), ()")
        if convention.has_hidden_outputs:
            taken = f"state[-1].pop({source.call(current_pass)}, ())"
            source.line(f"if state and state[-1] and (contributions := {taken}):")
            each = "tuple([x[0] for x in contributions])"
            source.line(f"    kinds = (contributions[0][0],) if len(contributions) == 1 else {each}")
        recorded = listed([f"None if {name} is None else {name}.requires_grad" for name in names])
        plain = listed([f"None if {name} is None else False" for name in names])
        grad_mode = source.call(torch._C.is_grad_enabled)
        source.line(f"kind = (True, {recorded}, kinds) if {grad_mode} else (False, {plain}, kinds)")
        Pruner(self._has_edge).write(source)
        self._write_unpacking(source)
        arguments = f"state, saved, {listed(names)}, contributions"
        source.line(f"if not {in_forward_mode(source)}:")
        source.line(f"    try: step = {source.constant(self._steps)}[kind, needed]")
        source.line(f"    except KeyError: step = {source.call(self._step, 'kind', 'needed')}")
        source.line(f"    try: return step({arguments})")
        # A cotangent that isn't a plain array makes the step raise. Any other error is raised again by the slow path.
        source.line("    except (RuntimeError, TypeError): pass")
        source.line(f"return {source.call(self._with_unusual_cotangents, 'needed', arguments)}")
        function = source.build()
        hide_from_dynamo(function)  # a model may call `autograd.grad` in its forward, while Dynamo is watching
        return function

    def _write_unpacking(self, source: Source) -> None:
        """Writes the code that sets `saved`. PyTorch raises there if a saved tensor has been freed or written to."""
        convention = self._convention
        if not convention.saved_as_tensors and not convention.saved_producers:
            source.line("saved = ()")
            return
        source.line("try: saved = ctx.saved_tensors")
        source.line(f"except RuntimeError: needed, saved = {source.call(self._unpack_what_is_read, 'ctx', 'kind')}")
        saved_bytes = sum(estimate(self._stage.slots[slot].type.nbytes) for slot in convention.saved_as_arrays)
        if saved_bytes > _WORTH_RELEASING_BYTES:
            keeps_graph = source.call(torch._C._autograd._get_current_graph_task_keep_graph)
            source.line(f"if not {keeps_graph}: ctx.state = None")

    def _unpack_what_is_read(self, ctx: Any, kind: Any) -> tuple[tuple[bool, ...], list[Any]]:
        """As in eager code, a pass for only some gradients fails only if it reads the tensor that was changed."""
        needed, unread = exactly_needed(ctx.next_functions), set()
        if list(needed) != self._has_edge:
            read: set[_Operand] = set()

            def note_inputs(variant: CompiledVariant, inputs: Sequence[_Operand]) -> list[None]:
                read.update(inputs)
                return [None] * len(variant.compiled.stage.graph.outputs)

            self._pull_back(_PassKind(*kind), needed, note_inputs)
            slots = self._convention.saved_as_tensors
            unread = {at for at, slot in enumerate(slots) if self._saved_operand(slot) not in read}
        try:
            return needed, [None if at in unread else x.unpack() for at, x in enumerate(ctx._raw_saved_tensors)]
        except RuntimeError:
            return needed, ctx.saved_tensors  # this raises too, with a better message

    def _with_unusual_cotangents(
        self, needed: tuple[bool, ...], state: Any, saved: Any, direct: Sequence[Any], contributions: list[Contribution]
    ) -> tuple[Any, ...]:
        """The slow path. It runs a step once or more on plain tensors, and hands on the gradients itself."""
        convention, count = self._convention, len(self._stage.graph.inputs)
        terms = [(slot - count, x) for slot, x in zip(convention.tensor_outputs, direct)] + terms_of(contributions)

        def with_plain(cotangents: Sequence[Any], batch_size: int | None) -> Any:
            plain = contribution_of([(output, x) for (output, _), x in zip(terms, cotangents) if x is not None])
            kind = _PassKind(torch.is_grad_enabled(), (), (plain[0],))
            batch = None if batch_size is None else _Batch(batch_size, state[0])
            found = self._slow_step(kind, needed, batch)(state, saved, (), [plain])
            if batch is None:
                return found
            # A gradient that doesn't depend on the cotangents, such as a zero, comes without the batch axis.
            pairs = zip(found, self._stage.graph.inputs)
            return [x if x is None or x.ndim > len(y.shape) else x.expand(batch.size, *x.shape) for x, y in pairs]

        gradients = pull_back_unusual(with_plain, [as_tensor(term) for _, term in terms])
        for producer in range(convention.producer_count):
            if own := self._for_producer(producer, gradients):
                contribute_recorded(state[convention.pending_position(producer)], contribution_of(own))
        return None, *[gradients[slot] for slot in convention.tensor_inputs], *[None] * convention.producer_count

    def _for_producer(self, producer: int, gradients: Sequence[Any]) -> list[tuple[int, Any]]:
        """The gradients by that producer's hidden outputs, each with the index of its output."""
        pairs = [(form.hidden, x) for form, x in zip(self._convention.forms, gradients) if x is not None]
        return [(hidden.output, x) for hidden, x in pairs if hidden and hidden.producer == producer]

    def _step(self, kind: Any, needed: tuple[bool, ...]) -> Callable[..., Any]:
        """The step for this kind of pass.

        It adds the gradients by hidden outputs to their producers' pending cotangents, and returns the rest as the
        engine expects them.
        """
        source, kind = Source("step", _STEP_PARAMETERS), _PassKind(*kind)
        gradients = self._pull_back(kind, needed, partial(self._write_stage, source, kind.is_recorded, "state[0]"))
        source.line(f"return {listed(self._write_handing_on(source, gradients, kind.is_recorded))}")
        return self._steps.setdefault((kind, needed), source.build())

    def _slow_step(self, kind: _PassKind, needed: tuple[bool, ...], batch: _Batch | None) -> Callable[..., Any]:
        """A step that returns a tensor or None for each input of the stage, and hands nothing on."""
        if step := self._slow_steps.get((kind, needed, batch)):
            return step
        if len(self._slow_steps) >= _MOST_SLOW_STEPS:
            self._slow_steps.clear()
        source = Source("step", _STEP_PARAMETERS)
        write = partial(self._write_stage, source, kind.is_recorded, "state[0]")
        if batch is not None:
            write = partial(self._write_batched_stage, source, kind.is_recorded, batch)
        gradients = self._pull_back(kind, needed, write)
        tensors = self._write_tensors(source, gradients)
        source.line(f"return {listed([tensors[x] for x in gradients])}")
        return self._slow_steps.setdefault((kind, needed, batch), source.build())

    def _pull_back(
        self, kind: _PassKind, needed: tuple[bool, ...], run: Callable[..., Any]
    ) -> Sequence[_Operand | None]:
        """The gradient by each input of the stage, as an expression. `needed` has a flag for each edge of the node."""
        convention, count = self._convention, len(self._stage.graph.inputs)
        terms: dict[int, list[_Operand]] = {}
        for position, (slot, flag) in enumerate(zip(convention.tensor_outputs, kind.direct)):
            if flag is not None:
                terms[slot - count] = [_Operand(None, f"direct[{position}]", requires_grad=flag)]
        for at, kinds in enumerate(kind.contributed):
            for position, (output, flag) in enumerate(kinds, 1):
                text = f"contributions[{at}][{position}]"
                term = _Operand(text, None) if flag is None else _Operand(None, text, requires_grad=flag)
                terms.setdefault(output, []).append(term)
        # The gradient by a hidden output is needed if the engine is going to run its producer's backward.
        by_slot, by_producer = dict(zip(convention.tensor_inputs, needed)), needed[len(convention.tensor_inputs) :]
        by_input = [
            by_producer[form.hidden.producer] if form.hidden else by_slot.get(slot, False)
            for slot, form in enumerate(convention.forms[:count])
        ]
        saved = [self._saved_operand(slot) for slot in self._stage.saved]
        requires_grad = attrgetter("requires_grad") if kind.is_recorded else None
        return pull_back(convention.compiled, saved, terms, tuple(by_input), (), run, requires_grad)

    def _saved_operand(self, slot: int) -> _Operand:
        arrays, tensors = self._convention.saved_as_arrays, self._convention.saved_as_tensors
        array = f"state[{1 + arrays.index(slot)}]" if slot in arrays else None
        tensor = f"saved[{tensors.index(slot)}]" if slot in tensors else None
        return _Operand(array, tensor, self._convention.forms[slot].hidden)

    def _pending(self, producer: int) -> str:
        return f"state[{self._convention.pending_position(producer)}]"

    def _ordering_tensor(self, producer: int) -> str:
        convention = self._convention
        return f"saved[{len(convention.saved_as_tensors) + convention.saved_producers.index(producer)}]"

    def _write_stage(
        self, source: Source, is_recorded: bool, sizes: str, variant: CompiledVariant, inputs: Sequence[_Operand]
    ) -> Sequence[_Operand | None]:
        """Writes the call of the next stage, and returns the expressions for its outputs."""
        stage, device_code = variant.compiled.stage, self._convention.device_code
        source.line(f"sizes = {sizes}")
        if stage.is_recorded:
            return self._write_recorded_stage(source, variant, inputs)
        names = [source.variable() for _ in stage.graph.outputs]
        arrays = [
            x.array or source.assign(device_code.array_of(source, str(x.tensor), value.type, is_recorded))
            for x, value in zip(inputs, stage.graph.inputs)
        ]
        device_code.call_stage(source, variant.compiled, arrays, names)
        return [_Operand(name, None) for name in names]

    def _write_batched_stage(
        self, source: Source, is_recorded: bool, batch: _Batch, variant: CompiledVariant, inputs: Sequence[_Operand]
    ) -> Sequence[_Operand | None]:
        """`_write_stage`, for cotangents with a leading batch axis. The saved values are the same for every row."""
        saved = set(map(self._saved_operand, self._stage.saved))
        requires_grad = tuple(variant.compiled.stage.requires_grad[: len(inputs)])
        batched = variant.compiled.batched(tuple(x not in saved for x in inputs), requires_grad, *batch)

        def original_outputs(slots: Sequence[Any]) -> list[Any]:
            return [slots[slot] for slot in batched.compiled.stage.results]

        def give(slots: Sequence[Any]) -> Sequence[Any]:
            return variant.give([*slots[: len(inputs)], *original_outputs(slots), None])

        sizes = repr((*batch.symbolic_sizes, batch.size) if batched.takes_size else ())
        twin = CompiledVariant(batched.compiled, variant.take, give)
        return original_outputs([*inputs, *self._write_stage(source, is_recorded, sizes, twin, inputs)])

    def _write_recorded_stage(
        self, source: Source, variant: CompiledVariant, inputs: Sequence[_Operand]
    ) -> list[_Operand | None]:
        """Applies the next stage as a Function of its own. Its hidden outputs have no expression here."""
        convention, stage = self._convention, variant.compiled.stage
        # Eager code wouldn't have saved a gradient, so the user may write to one. If the stage saves it, it's a copy.
        gradient_slots = variant.give([*range(len(stage.slots)), None])
        visible = {gradient_slots[slot] for slot in convention.tensor_inputs}
        copied = sorted(slot for slot in stage.saved if slot >= len(inputs) and slot in visible)
        # The new Function numbers afresh the producers whose hidden outputs it reads.
        producers = sorted({x.hidden.producer for x in inputs if x.hidden})
        hidden = [x.hidden and x.hidden._replace(producer=producers.index(x.hidden.producer)) for x in inputs]
        forms = [SlotForm(bool(x.tensor), bool(x.array), own) for x, own in zip(inputs, hidden)]
        function = self._make_function(
            variant.compiled, convention.device_code, forms, stage.results, convention.may_hide, saved_as_copies=copied
        )
        given = listed(["sizes", *(x.array for x in inputs if x.array), *map(self._pending, producers)])
        tensors = [*(x.tensor for x in inputs if x.tensor), *map(self._ordering_tensor, producers)]
        made = source.assign(source.call(function.apply, given, *tensors))
        outputs = {slot: _Operand(None, f"{made}[{at}]") for at, slot in enumerate(function.convention.tensor_outputs)}
        return [outputs.get(slot) for slot in range(len(inputs), len(stage.slots))]

    def _write_tensors(self, source: Source, gradients: Sequence[_Operand | None]) -> dict[_Operand | None, str]:
        """An expression for each of these gradients as a tensor.

        The engine adds in place into a tensor that only it holds. So an array that came in a contribution is copied,
        since other pending cotangents may share it.
        """
        device_code = self._convention.device_code
        tensors: dict[_Operand | None, str] = {None: "None"}
        for x in gradients:
            if x is not None and x not in tensors:
                array = str(x.array)
                own = device_code.copy_of(array) if array.startswith("contributions") else array
                tensors[x] = x.tensor or source.assign(device_code.tensor_of(source, own))
        return tensors

    def _write_handing_on(self, source: Source, gradients: Sequence[_Operand | None], is_recorded: bool) -> list[str]:
        """Writes the contributions to the producers, and returns the expressions that the engine gets."""
        convention, add = self._convention, contribute_recorded if is_recorded else contribute
        for_engine = [gradients[slot] for slot in convention.tensor_inputs]
        tensors = self._write_tensors(source, for_engine)
        for producer in range(convention.producer_count):
            # A gradient that the engine gets too is contributed as the same tensor, so the engine won't add into it.
            terms = [(output, x, tensors.get(x, x.tensor)) for output, x in self._for_producer(producer, gradients)]
            if any(tensor for *_, tensor in terms):
                items = listed([f"({output}, {tensor or x.array})" for output, x, tensor in terms])
                source.line(source.call(add, self._pending(producer), source.call(contribution_of, items)))
            elif terms:
                kinds = source.constant(tuple((output, None) for output, *_ in terms))
                source.line(source.call(add, self._pending(producer), listed([kinds, *(x.array for _, x, _ in terms)])))
        return ["None", *(tensors[x] for x in for_engine), *["None"] * convention.producer_count]

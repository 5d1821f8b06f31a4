"""A closure's backward: it picks the variant of the next stage that this pass needs, and applies its closure."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from stagejit.closure.compiled_stage import CompiledVariant
from stagejit.closure.pull_back import pull_back
from stagejit.closure.source import Source, listed
from stagejit.interop.torch.cotangents import in_forward_mode, pull_back_unusual
from stagejit.interop.torch.inbox import (
    Letter,
    Pattern,
    as_tensor,
    current_pass,
    letter_of,
    post,
    post_recorded,
    terms_of,
)
from stagejit.interop.torch.ports import Home, Layout, Port
from stagejit.interop.torch.prologue import hide_from_dynamo
from stagejit.interop.torch.pruning import Pruner, exactly_needed
from stagejit.ir.sizes import estimate

_WORTH_RELEASING_BYTES = 4096  # less than this goes with the node, like the node's own memory


class _Kind(NamedTuple):
    """What a backward pass brings."""

    is_recorded: bool
    direct: tuple[bool | None, ...]  # for each output tensor: None without a cotangent, or whether that requires grad
    patterns: tuple[Pattern, ...]  # of the letters in the inbox


class _Operand(NamedTuple):
    """In generated code, the expressions for one value."""

    array: str | None
    tensor: str | None
    home: Home | None = None
    requires_grad: bool = False


class Backward:
    """`host` makes the closure of a stage."""

    def __init__(self, layout: Layout, host: Callable[..., Any]) -> None:
        self._layout, self._host, self._stage = layout, host, layout.compiled.stage
        # For each of the node's edges, whether it is there.
        self._edges = [self._stage.requires_grad[slot] for slot in layout.inputs] + [True] * layout.given_bundles
        self._steps: dict[Any, Callable[..., Any]] = {}

    def function(self) -> Callable[..., Any]:
        layout = self._layout
        names = [f"g{position}" for position in range(len(layout.outputs))]
        source = Source("backward", ", ".join(["ctx", *names, *["_"] * layout.has_bundle]))
        source.line("state, letters, patterns = ctx.state, (), ()")
        if layout.has_bundle:
            source.line(f"if state and state[-1] and (letters := state[-1].pop({source.call(current_pass)}, ())):")
            source.line("    patterns = (letters[0][0],) if len(letters) == 1 else tuple([x[0] for x in letters])")
        recorded = listed([f"None if {name} is None else {name}.requires_grad" for name in names])
        plain = listed([f"None if {name} is None else False" for name in names])
        grad_mode = source.call(torch._C.is_grad_enabled)
        source.line(f"kind = (True, {recorded}, patterns) if {grad_mode} else (False, {plain}, patterns)")
        Pruner(self._edges).write(source)
        self._write_unpacking(source)
        arguments = f"state, saved, {listed(names)}, letters"
        source.line(f"if not {in_forward_mode(source)}:")
        source.line(f"    try: step = {source.constant(self._steps)}[kind, needed]")
        source.line(f"    except KeyError: step = {source.call(self._step, 'kind', 'needed')}")
        source.line(f"    try: return step({arguments})")
        source.line("    except (RuntimeError, TypeError): pass")  # any error but an unusual cotangent comes again
        source.line(f"return {source.call(self._with_unusual_cotangents, 'needed', arguments)}")
        function = source.build()
        hide_from_dynamo(function)  # a model may call `autograd.grad` in its forward
        return function

    def _write_unpacking(self, source: Source) -> None:
        """PyTorch raises here if a saved tensor has been freed or written to."""
        layout = self._layout
        if not layout.kept and not layout.kept_bundles:
            source.line("saved = ()")
            return
        source.line("try: saved = ctx.saved_tensors")
        source.line(f"except RuntimeError: needed, saved = {source.call(self._despite_a_write, 'ctx', 'kind')}")
        if sum(estimate(self._stage.slots[slot].type.nbytes) for slot in layout.held) > _WORTH_RELEASING_BYTES:
            keeps_graph = source.call(torch._C._autograd._get_current_graph_task_keep_graph)
            source.line(f"if not {keeps_graph}: ctx.state = None")

    def _despite_a_write(self, ctx: Any, kind: Any) -> tuple[tuple[bool, ...], list[Any]]:
        """Like eager code, a partial pass fails only if it reads the tensor that was written to."""
        needed, unread = exactly_needed(ctx.next_functions), set()
        if list(needed) != self._edges:
            read: set[_Operand] = set()

            def note_inputs(variant: CompiledVariant, inputs: Sequence[_Operand]) -> list[None]:
                read.update(inputs)
                return [None] * len(variant.compiled.stage.graph.outputs)

            self._pull_back(_Kind(*kind), needed, note_inputs)
            unread = {at for at, slot in enumerate(self._layout.kept) if self._saved_operand(slot) not in read}
        try:
            return needed, [None if at in unread else x.unpack() for at, x in enumerate(ctx._raw_saved_tensors)]
        except RuntimeError:
            return needed, ctx.saved_tensors  # which words the error better

    def _with_unusual_cotangents(
        self, needed: tuple[bool, ...], state: Any, saved: Any, direct: Sequence[Any], letters: list[Letter]
    ) -> tuple[Any, ...]:
        layout, count = self._layout, len(self._stage.graph.inputs)
        terms = [(slot - count, x) for slot, x in zip(layout.outputs, direct)] + terms_of(letters)

        def with_plain(cotangents: Sequence[Any]) -> Any:
            letter = letter_of([(output, x) for (output, _), x in zip(terms, cotangents) if x is not None])
            kind = _Kind(torch.is_grad_enabled(), (), (letter[0],))
            return self._step(kind, needed, delivers=False)(state, saved, (), [letter])

        gradients = pull_back_unusual(with_plain, [as_tensor(term) for _, term in terms])
        for bundle, inbox in enumerate(state[1 + len(layout.held) :][: layout.given_bundles]):
            pairs = [(port.home, x) for port, x in zip(layout.ports, gradients) if x is not None]
            if own := [(home.output, x) for home, x in pairs if home and home.bundle == bundle]:
                post_recorded(inbox, letter_of(own))
        return None, *[gradients[slot] for slot in layout.inputs], *[None] * layout.given_bundles

    def _pull_back(self, kind: _Kind, needed: tuple[bool, ...], run: Callable[..., Any]) -> Sequence[_Operand | None]:
        """The backward pass on expressions: the gradient by each input, where `run` gives the next stage's outputs."""
        layout, count = self._layout, len(self._stage.graph.inputs)
        terms: dict[int, list[_Operand]] = {}
        for position, (slot, flag) in enumerate(zip(layout.outputs, kind.direct)):
            if flag is not None:
                terms[slot - count] = [_Operand(None, f"direct[{position}]", requires_grad=flag)]
        for at, pattern in enumerate(kind.patterns):
            for position, (output, flag) in enumerate(pattern, 1):
                text = f"letters[{at}][{position}]"
                term = _Operand(text, None) if flag is None else _Operand(None, text, requires_grad=flag)
                terms.setdefault(output, []).append(term)
        wanted, bundles = dict(zip(layout.inputs, needed)), needed[len(layout.inputs) :]
        asked = [
            bundles[x.home.bundle] if x.home else wanted.get(at, False) for at, x in enumerate(layout.ports[:count])
        ]
        saved = [self._saved_operand(slot) for slot in self._stage.saved]
        requires_grad = attrgetter("requires_grad") if kind.is_recorded else None
        return pull_back(layout.compiled, saved, terms, tuple(asked), (), run, requires_grad)

    def _step(self, kind: Any, needed: tuple[bool, ...], delivers: bool = True) -> Callable[..., Any]:
        """The code for one variant. Unless it `delivers` the gradients, it returns a tensor or None for each input."""
        key = (kind, needed) if delivers else (kind, needed, delivers)
        if key not in self._steps:
            source = Source("step", "state, saved, direct, letters")
            kind = _Kind(*kind)
            gradients = self._pull_back(kind, needed, partial(self._write_stage, source, kind.is_recorded))
            tensors = self._write_delivery(source, gradients, delivers, kind.is_recorded)
            source.line(f"return {listed(tensors)}")
            self._steps[key] = source.build()
        return self._steps[key]

    def _saved_operand(self, slot: int) -> _Operand:
        layout = self._layout
        array = f"state[{1 + layout.held.index(slot)}]" if slot in layout.held else None
        tensor = f"saved[{layout.kept.index(slot)}]" if slot in layout.kept else None
        return _Operand(array, tensor, layout.ports[slot].home)

    def _inbox(self, bundle: int) -> str:
        return f"state[{1 + len(self._layout.held) + bundle}]"

    def _write_stage(
        self, source: Source, is_recorded: bool, variant: CompiledVariant, inputs: Sequence[_Operand]
    ) -> Sequence[_Operand | None]:
        """Writes the call of the next stage, and gives its outputs."""
        stage, crossing = variant.compiled.stage, self._layout.crossing
        source.line("sizes = state[0]")
        if stage.is_recorded:
            return self._write_closure(source, variant, inputs)
        names = [source.variable() for _ in stage.graph.outputs]
        arrays = [
            x.array or source.assign(crossing.array_of(source, str(x.tensor), value.type, is_recorded))
            for x, value in zip(inputs, stage.graph.inputs)
        ]
        crossing.call_stage(source, variant.compiled, arrays, names)
        return [_Operand(name, None) for name in names]

    def _write_closure(
        self, source: Source, variant: CompiledVariant, inputs: Sequence[_Operand]
    ) -> list[_Operand | None]:
        layout, compiled = self._layout, variant.compiled
        slots = variant.give([*range(len(compiled.stage.slots)), None])
        # The user may write to a gradient, which eager code wouldn't have saved.
        private = {slots[at] for at in layout.inputs} & {slot for slot in compiled.stage.saved if slot >= len(inputs)}
        bundles = sorted({x.home.bundle for x in inputs if x.home})
        homes = [x.home and x.home._replace(bundle=bundles.index(x.home.bundle)) for x in inputs]
        ports = [Port(bool(x.tensor), bool(x.array), home) for x, home in zip(inputs, homes)]
        hosted = self._host(
            compiled, layout.crossing, ports, compiled.stage.results, layout.is_bundled, (), sorted(private)
        )
        given = listed(["sizes", *(x.array for x in inputs if x.array), *map(self._inbox, bundles)])
        tokens = [f"saved[{len(layout.kept) + layout.kept_bundles.index(bundle)}]" for bundle in bundles]
        made = source.assign(source.call(hosted.apply, given, *(x.tensor for x in inputs if x.tensor), *tokens))
        outputs = {slot: _Operand(None, f"{made}[{at}]") for at, slot in enumerate(hosted.layout.outputs)}
        return [outputs.get(slot) for slot in range(len(inputs), len(compiled.stage.slots))]

    def _write_delivery(self, source: Source, gradients: Sequence[Any], delivers: bool, is_recorded: bool) -> list[str]:
        """The engine adds into a tensor that it alone holds, so no array may reach both it and an inbox."""
        layout, slots = self._layout, range(len(gradients))
        tensors = {None: "None"}
        for x in [gradients[slot] for slot in (layout.inputs if delivers else slots)]:
            if x not in tensors:
                own = layout.crossing.copy_of(x.array) if x.array and x.array.startswith("letters") else x.array
                tensors[x] = x.tensor or source.assign(layout.crossing.tensor_of(source, own))
        if not delivers:
            return [tensors[x] for x in gradients]
        send = post_recorded if is_recorded else post
        for bundle in range(layout.given_bundles):
            pairs = [(port.home, x) for port, x in zip(layout.ports, gradients) if x is not None]
            terms = [(home.output, x, tensors.get(x, x.tensor)) for home, x in pairs if home and home.bundle == bundle]
            if any(tensor for *_, tensor in terms):
                items = listed([f"({output}, {tensor or x.array})" for output, x, tensor in terms])
                source.line(source.call(send, self._inbox(bundle), source.call(letter_of, items)))
            elif terms:
                pattern = source.constant(tuple((output, None) for output, *_ in terms))
                source.line(source.call(send, self._inbox(bundle), listed([pattern, *(x.array for _, x, _ in terms)])))
        return ["None", *(tensors[gradients[slot]] for slot in layout.inputs), *["None"] * layout.given_bundles]

"""A stage with its machine code and the variants of the next stage, each made on first use. It knows no tape."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from stagejit.backends import Executable, build
from stagejit.closure.slow_calls import DERIVING, FIRST_RUN, GENERATING, CompileClock
from stagejit.eager.passes.cache import PassCache
from stagejit.ir.graph import Graph, with_sizes
from stagejit.ir.interpreter import picker
from stagejit.ir.sizes import UndecidedError, symbol
from stagejit.ops.batching import batched_graph
from stagejit.stages.forward_stage import ForwardRequest, forward_variant, inputs_used
from stagejit.stages.stage import Request, Stage, Variant
from stagejit.stages.tangent import NoForwardRuleError

_MOST_BATCHED = 64  # how many batched copies of one stage are cached


class CompiledVariant(NamedTuple):
    """One variant of the next stage, and how its inputs and outputs connect to the stage before it."""

    compiled: CompiledStage
    # Picks its inputs from the saved values followed by the terms of the cotangents.
    take: Callable[[Sequence[Any]], Sequence[Any]]
    # Picks the gradients from its inputs, its outputs, and a final None that stands for an absent gradient.
    give: Callable[[Sequence[Any]], Sequence[Any]]


class BatchedStage(NamedTuple):
    """A copy of a stage for `vmap`. Its results are all the outputs of the original, the saved ones too."""

    compiled: CompiledStage
    is_batched: Sequence[bool]  # for each result, whether it has the batch axis
    takes_size: bool  # whether the batch size is passed at run time, as one more symbolic size


class CompiledStage:
    def __init__(
        self,
        stage: Stage,
        is_batched: bool = False,
        clock: CompileClock | None = None,
        pass_cache: PassCache | None = None,
    ) -> None:
        """All the stages that come from one trace share the `clock` and the `pass_cache`."""
        self.pass_cache = pass_cache or PassCache()
        self.stage, self.is_batched = stage, is_batched
        self.clock = clock or CompileClock()
        self.pick_saved = picker(stage.saved)
        flags = stage.requires_grad[len(stage.graph.inputs) :]
        self.output_edges = [index if flag else None for index, flag in enumerate(flags)]
        self.variants: dict[tuple[Any, ...], CompiledVariant | None] = {}
        self._forward_variants: dict[ForwardRequest, CompiledVariant | None] = {}
        self.forward_refusals: dict[ForwardRequest, str] = {}  # why these requests have no forward stage
        self._inputs_used: dict[frozenset[int], Sequence[bool]] = {}
        self._batched: dict[tuple[Any, ...], BatchedStage | None] = {}
        self.executable: Executable | None = None
        self.run: Callable[..., Sequence[Any]] = self._build_and_run

    def built(self) -> Executable:
        if self.executable is None:
            stage = self.stage
            with self.clock.timing(GENERATING, stage.graph.nodes):
                self.executable = build(stage.options.backend, stage.graph, stage.result_count, stage.options.optimize)
            self.run = self.executable.run
        return self.executable

    def _build_and_run(self, *arrays: Any, **sizes: Any) -> Sequence[Any]:
        executable = self.built()
        with self.clock.timing(FIRST_RUN):  # a back end plans, and compiles its kernels, when it first runs
            return executable.run(*arrays, **sizes)

    def variant(self, request: tuple[Any, ...]) -> CompiledVariant | None:
        """The next stage for the fields of a `Request`, or None if every gradient that it asks for is absent."""
        if request not in self.variants:
            with self.clock.timing(DERIVING):
                found = self.stage.next(Request(*request))
            self.variants.setdefault(request, found and self._compiled(found))
        return self.variants[request]

    def forward_variant(self, request: ForwardRequest) -> CompiledVariant | None:
        """The forward stage for `request`, or None if every series that it asks for is absent."""
        if request not in self._forward_variants and request not in self.forward_refusals:
            try:
                with self.clock.timing(DERIVING):
                    found = forward_variant(self.stage, request)
                self._forward_variants.setdefault(request, found and self._compiled(found))
            except NoForwardRuleError as error:
                self.forward_refusals[request] = str(error)
        if request not in self._forward_variants:
            raise NoForwardRuleError(self.forward_refusals[request])
        return self._forward_variants[request]

    def inputs_used(self, outputs: Collection[int]) -> Sequence[bool]:
        """For each input, whether the derivatives of these outputs depend on its own."""
        if (key := frozenset(outputs)) not in self._inputs_used:
            self._inputs_used[key] = inputs_used(self.stage, key)
        return self._inputs_used[key]

    def _compiled(self, variant: Variant) -> CompiledVariant:
        return CompiledVariant(
            CompiledStage(variant.stage, self.is_batched, self.clock, self.pass_cache),
            picker(variant.takes),
            picker([-1 if x is None else x for x in variant.gives]),
        )

    def batched(
        self, flags: tuple[bool, ...], requires_grad: tuple[bool, ...], size: int, sizes: tuple[int, ...]
    ) -> BatchedStage:
        """A copy of this stage in which the flagged inputs have a leading batch axis of length `size`.

        The first copy is specialised on that size. When a second size arrives, the copy is made with a symbolic
        size, so that it serves all later ones, unless a batching rule needs to know the number.
        """
        kind, known = (flags, requires_grad), self._batched
        if found := known.get((kind, size, sizes)) or (size > 1 and known.get((kind,))):
            return found
        if size > 1 and (kind,) not in known and any(key[0] == kind for key in list(known)):
            try:
                known[kind,] = found = self._batch(self.stage.graph, *kind, symbol(len(sizes)))
                return found
            except UndecidedError:
                known[kind,] = None
        if len(known) >= _MOST_BATCHED:
            known.clear()
        known[kind, size, sizes] = found = self._batch(with_sizes(self.stage.graph, sizes), *kind, size)
        return found

    def _batch(self, graph: Graph, flags: Sequence[bool], requires_grad: Sequence[bool], size: Any) -> BatchedStage:
        with self.clock.timing(DERIVING):
            graph, is_batched = batched_graph(graph, flags, size)
            stage = Stage(graph, requires_grad, self.stage.options, self.stage.ends)
        return BatchedStage(
            CompiledStage(stage, True, self.clock, self.pass_cache), is_batched, not isinstance(size, int)
        )

    def descendants(self) -> Iterator[tuple[Request | ForwardRequest | None, CompiledStage]]:
        """This stage and all that have been derived from it so far, each with the request that selected it."""
        yield None, self
        for batched in filter(None, list(self._batched.values())):
            yield from batched.compiled.descendants()
        following: list[tuple[Request | ForwardRequest, CompiledVariant | None]] = [*self._forward_variants.items()]
        following += [(Request(*fields), variant) for fields, variant in list(self.variants.items())]
        for request, variant in following:
            for own_request, compiled in variant.compiled.descendants() if variant else ():
                yield own_request or request, compiled

"""A stage with its machine code and the variants that follow it. It knows nothing of any tape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from stagejit.backends import Executable, build
from stagejit.closure.slow_calls import DERIVING, FIRST_RUN, GENERATING, CompileClock
from stagejit.eager.batched_graphs import batched_graph
from stagejit.ir.graph import Graph, with_sizes
from stagejit.ir.sizes import UndecidedError, symbol
from stagejit.stages.stage import Request, Stage

_MOST_BATCHED = 64  # copies of one stage


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Takes these items of a sequence without running Python code for each."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1 or None) if positions else slice(0))


class CompiledVariant(NamedTuple):
    compiled: CompiledStage
    take: Callable[[Sequence[Any]], Sequence[Any]]
    give: Callable[[Sequence[Any]], Sequence[Any]]  # from the slots and then a None, for absent gradients


class BatchedStage(NamedTuple):
    """Its results are all the outputs of the stage that it batches, the saved ones too."""

    compiled: CompiledStage
    is_batched: Sequence[bool]  # for each result
    takes_size: bool  # as one more symbol


class CompiledStage:
    def __init__(self, stage: Stage, is_batched: bool = False, clock: CompileClock | None = None) -> None:
        self.stage, self.is_batched = stage, is_batched
        self.clock = clock or CompileClock()
        self.pick_saved = picker(stage.saved)
        flags = stage.requires_grad[len(stage.graph.inputs) :]
        self.output_edges = [index if flag else None for index, flag in enumerate(flags)]
        self.variants: dict[tuple[Any, ...], CompiledVariant | None] = {}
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
        """The next stage for the fields of a `Request`, derived on first use."""
        if request not in self.variants:
            with self.clock.timing(DERIVING):
                found = self.stage.next(Request(*request))
            made = found and CompiledVariant(
                CompiledStage(found.stage, self.is_batched, self.clock),
                picker(found.takes),
                picker([-1 if x is None else x for x in found.gives]),
            )
            self.variants.setdefault(request, made)
        return self.variants[request]

    def batched(
        self, flags: tuple[bool, ...], requires_grad: tuple[bool, ...], size: int, sizes: tuple[int, ...]
    ) -> BatchedStage:
        """This stage for a batch of the flagged inputs. From the second size on, it serves any, if its rules allow."""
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
        return BatchedStage(CompiledStage(stage, True, self.clock), is_batched, not isinstance(size, int))

    def descendants(self) -> Iterator[tuple[Request | None, CompiledStage]]:
        """This stage and every variant that has been derived from it."""
        yield None, self
        for batched in filter(None, list(self._batched.values())):
            yield from batched.compiled.descendants()
        for request, variant in list(self.variants.items()):
            for own_request, compiled in variant.compiled.descendants() if variant else ():
                yield own_request or Request(*request), compiled

"""A stage with its machine code and the variants that follow it. It knows nothing of any tape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from stagejit.backends import Executable, build
from stagejit.stages.stage import Request, Stage


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Takes these items of a sequence without running Python code for each."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1 or None) if positions else slice(0))


class CompiledVariant(NamedTuple):
    compiled: CompiledStage
    take: Callable[[Sequence[Any]], Sequence[Any]]
    give: Callable[[Sequence[Any]], Sequence[Any]]  # from the slots and then a None, for absent gradients


class CompiledStage:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.pick_saved = picker(stage.saved)
        flags = stage.requires_grad[len(stage.graph.inputs) :]
        self.output_edges = [index if flag else None for index, flag in enumerate(flags)]
        self.variants: dict[tuple[Any, ...], CompiledVariant | None] = {}
        self.executable: Executable | None = None
        self.run: Callable[..., Sequence[Any]] = self._build_and_run

    def _build_and_run(self, *arrays: Any, **sizes: Any) -> Sequence[Any]:
        stage = self.stage
        self.executable = build(stage.options.backend, stage.graph, stage.result_count, stage.options.optimize)
        self.run = self.executable.run
        return self.run(*arrays, **sizes)

    def variant(self, request: tuple[Any, ...]) -> CompiledVariant | None:
        """The next stage for the fields of a `Request`, derived on first use."""
        if request not in self.variants:
            found = self.stage.next(Request(*request))
            made = found and CompiledVariant(
                CompiledStage(found.stage), picker(found.takes), picker([-1 if x is None else x for x in found.gives])
            )
            self.variants.setdefault(request, made)
        return self.variants[request]

    def descendants(self) -> Iterator[tuple[Request | None, CompiledStage]]:
        """This stage and every variant that has been derived from it."""
        yield None, self
        for request, variant in list(self.variants.items()):
            for own_request, compiled in variant.compiled.descendants() if variant else ():
                yield own_request or Request(*request), compiled

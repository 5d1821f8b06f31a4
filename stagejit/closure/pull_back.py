"""The backward pass of one run of a stage, for every tape that hosts stages: ours, PyTorch's and JAX's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from stagejit.closure.compiled_stage import CompiledStage, CompiledVariant
from stagejit.stages.stage import MaskRequest

# Values are only moved about here, so a host may represent them as it likes: as arrays, as values of a graph that
# it is building, or as expressions in code that it is generating.
T = TypeVar("T")


def pull_back(
    compiled: CompiledStage,
    saved: Sequence[T],
    terms: Mapping[int, Iterable[T]],
    needed: tuple[bool, ...],
    taps: tuple[int, ...],
    run: Callable[[CompiledVariant, Sequence[T]], Iterable[T | None]],
    requires_grad: Callable[[T], object] | None = None,
    masks: tuple[MaskRequest, Iterable[T]] | None = None,
) -> Sequence[T | None]:
    """The gradient by each input of the stage and then by each output in `taps`, with None for an absent one.

    saved: the values that this run of the stage saved.
    terms: for each output that has a cotangent, the terms that add up to it.
    needed: for each input, whether this pass needs its gradient.
    run: the host's call. It runs the chosen variant of the next stage on the given inputs, records that on the
        host's tape if the pass is recorded, and returns the outputs. It isn't called if every gradient is absent.
    requires_grad: tells whether a term requires grad. A host gives it exactly when the pass is recorded.
    masks: from a host that carries masks, the request and the given masks. The wanted ones then follow the gradients.
    """
    seeded, recorded, values = [], [], [*saved]
    for output in sorted(terms):
        for term in terms[output]:
            seeded.append(output)
            values.append(term)
            if requires_grad:
                recorded.append(bool(requires_grad(term)))
    # These are the fields of a `Request`, as a plain tuple, which is faster to make.
    request: tuple[Any, ...] = (tuple(seeded), needed, taps, requires_grad and tuple(recorded))
    if masks:
        request += (masks[0],)
        values += masks[1]
    variant = compiled.variants.get(request) or compiled.variant(request)
    if variant is None:
        return (None,) * (len(needed) + len(taps) + (len(masks[0].wanted) if masks else 0))
    inputs = variant.take(values)
    return variant.give([*inputs, *run(variant, inputs), None])

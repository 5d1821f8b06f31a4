"""The backward pass of one run of a stage, for every tape that hosts stages: ours, PyTorch's and JAX's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from stagejit.closure.compiled_stage import CompiledStage, CompiledVariant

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
) -> Sequence[T | None]:
    """The gradient by each input of the stage and then by each output in `taps`, with None for an absent one.

    saved: the values that this run of the stage saved.
    terms: for each output that has a cotangent, the terms that add up to it.
    needed: for each input, whether this pass needs its gradient.
    run: the host's call. It runs the chosen variant of the next stage on the given inputs, records that on the
        host's tape if the pass is recorded, and returns the outputs. It isn't called if every gradient is absent.
    requires_grad: tells whether a term requires grad. A host gives it exactly when the pass is recorded.
    """
    seeded, recorded, values = [], [], [*saved]
    for output in sorted(terms):
        for term in terms[output]:
            seeded.append(output)
            values.append(term)
            if requires_grad:
                recorded.append(bool(requires_grad(term)))
    # These are the fields of a `Request`, as a plain tuple, which is faster to make.
    request = (tuple(seeded), needed, taps, requires_grad and tuple(recorded))
    variant = compiled.variants.get(request) or compiled.variant(request)
    if variant is None:
        return (None,) * (len(needed) + len(taps))
    inputs = variant.take(values)
    return variant.give([*inputs, *run(variant, inputs), None])

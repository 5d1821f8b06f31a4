"""A random draw that is about to be made, as a generator hands it to the running interceptor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from stagejit.eager.dynamic import current
from stagejit.eager.interception import Rewindable, in_compiled_function, innermost
from stagejit.eager.tape import new_var
from stagejit.eager.tensor import Tensor, wrap
from stagejit.ir.types import Shape


class Draw(NamedTuple):
    """The sample is `method(stream, *arguments)`, where `stream` is the generator's NumPy generator.

    batched: gives the draw that stacks so many independent ones.
    is_flat: whether that draw takes the same numbers from the stream as so many single ones would.
    """

    generator: Rewindable
    method: Callable[..., Any]
    arguments: tuple[Any, ...]
    shape: Shape
    batched: Callable[[int], Draw]
    is_flat: bool = False

    def made(self) -> Tensor:
        """Makes it now. In a compiled function the sample is an input, which each call draws again."""
        sample = self.generator._sample
        if not in_compiled_function():
            return wrap(sample(self.method, *current(self.arguments)))
        data = innermost().host_input(sample, (self.method, *self.arguments), self.shape, self.generator)
        return wrap(new_var((data, None)))

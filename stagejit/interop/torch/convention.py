"""The calling convention of a stage's `autograd.Function`: what it takes, returns and saves, and in which form.

A stage's saved values are differentiable outputs, but making a tensor of each would cost more than a small kernel
does. So the ones that only later stages read are *hidden outputs*: they stay arrays, and PyTorch never sees them.
The run of a stage that made them is their *producer*. A producer has two things in their place:

- an *ordering tensor*, an empty extra output. Every stage that reads a hidden output takes it as an input, so the
  autograd engine runs the backward of all those stages before the producer's.
- its *pending cotangents*, where those stages leave the cotangents of the hidden outputs (`pending_cotangents.py`).

Hooks on saved tensors, as in checkpointing, must see every saved value, so under them nothing is hidden.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stagejit.closure.compiled_stage import CompiledStage
from stagejit.interop.torch.device_code import DeviceCode


class HiddenOutput(NamedTuple):
    """Names the output that a value is, and so where its cotangent must go."""

    producer: int  # an index among the producers that one Function knows
    output: int


class SlotForm(NamedTuple):
    """How one input or output of a stage is passed. An input may be given both as a tensor and as an array."""

    is_tensor: bool
    is_array: bool
    hidden: HiddenOutput | None = None


class CallingConvention:
    """What the generated forward and backward of one Function agree on.

    The producers that it knows are numbered: first the `producer_count` whose hidden outputs it reads, and then
    itself, if it has hidden outputs. `ctx.saved_tensors` holds the slots `saved_as_tensors`, and then the ordering
    tensors of `saved_producers`. `ctx.state` holds the values of the symbolic sizes, the slots `saved_as_arrays`, and
    then the pending cotangents of each producer.
    """

    def __init__(
        self,
        compiled: CompiledStage,
        device_code: DeviceCode,
        forms: Sequence[SlotForm],
        producer_count: int,
        saved_as_tensors: list[int],
        may_hide: bool,
    ) -> None:
        self.compiled, self.forms, self.producer_count = compiled, forms, producer_count
        self.device_code, self.saved_as_tensors, self.may_hide = device_code, saved_as_tensors, may_hide
        count, saved = len(compiled.stage.graph.inputs), compiled.stage.saved
        tensors = [slot for slot, form in enumerate(forms) if form.is_tensor]
        self.tensor_inputs = [slot for slot in tensors if slot < count]
        self.tensor_outputs = [slot for slot in tensors if slot >= count]
        self.has_hidden_outputs = any(form.hidden for form in forms[count:])
        self.saved_producers = sorted({hidden.producer for slot in saved if (hidden := forms[slot].hidden)})
        # A hook may move a saved tensor elsewhere to free its memory, which keeping its array too would defeat.
        self.saved_as_arrays = [slot for slot in saved if may_hide or slot not in saved_as_tensors]

    def pending_position(self, producer: int) -> int:
        """Where that producer's pending cotangents are in `ctx.state`."""
        return 1 + len(self.saved_as_arrays) + producer

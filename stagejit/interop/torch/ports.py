"""How each slot of a stage travels on PyTorch's tape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stagejit.closure.compiled_stage import CompiledStage
from stagejit.interop.torch.calling import Crossing


class Home(NamedTuple):
    """Where a bundled value's cotangent goes: to an output of the closure that made the bundle."""

    bundle: int
    output: int


class Port(NamedTuple):
    is_tensor: bool
    is_array: bool
    home: Home | None = None


class Layout:
    """A closure's bundles are the ones that it is given, and then its own if it has one.

    It saves the tensors of the slots `kept`, and then the tokens of `kept_bundles`. Its `ctx.state` is its sizes,
    the arrays of the slots `held`, and every bundle's inbox.
    """

    def __init__(
        self,
        compiled: CompiledStage,
        crossing: Crossing,
        ports: Sequence[Port],
        given_bundles: int,
        kept: list[int],
        is_bundled: bool,
    ) -> None:
        self.compiled, self.ports, self.given_bundles = compiled, ports, given_bundles
        self.crossing, self.kept, self.is_bundled = crossing, kept, is_bundled
        count, saved = len(compiled.stage.graph.inputs), compiled.stage.saved
        tensors = [slot for slot, port in enumerate(ports) if port.is_tensor]
        self.inputs, self.outputs = [x for x in tensors if x < count], [x for x in tensors if x >= count]
        self.has_bundle = any(port.home for port in ports[count:])
        self.kept_bundles = sorted({home.bundle for slot in saved if (home := ports[slot].home)})
        # A hook may move a saved tensor elsewhere, which holding its array would undo.
        self.held = [slot for slot in saved if is_bundled or slot not in kept]

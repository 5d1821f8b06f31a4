"""The "cupy" back end: a stage as launches on the current stream of its inputs' device."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np

from stagejit.backends.counters import TOTALS
from stagejit.backends.cpu.timing import describe
from stagejit.backends.cupy.fused_kernel import Arguments, FusedKernel
from stagejit.backends.cupy.graphs import MemoryRange, is_worth_a_graph
from stagejit.backends.cupy.plan import Plan
from stagejit.backends.cupy.runtime import card_of, cupy
from stagejit.backends.cupy.schedule import Part, fused_parts
from stagejit.backends.interface import Executable, KernelCost
from stagejit.errors import DeviceError
from stagejit.fuse.launches import launches
from stagejit.fuse.loop_ir import Access, Launch, Loop, Product
from stagejit.ir.evaluation import evaluate_graph
from stagejit.ir.graph import Graph, Node, Value, with_sizes
from stagejit.ir.layout import Layout
from stagejit.ir.primitive import Family, Primitive
from stagejit.ir.sizes import UndecidedError, substitute

_PLANS_KEPT = 64
_PROFILED_RUNS = 7

Strides = tuple[int, ...] | None  # in elements; None is C order


class _Unlisted(Primitive):
    def __post_init__(self) -> None:
        """Skips the registration in `PRIMITIVES`, since this primitive never reaches a tape or a file."""


_restride = _Unlisted(
    "restride",
    Family.VIEW,
    lambda x, strides: x.type,
    lambda x, strides: x,
    None,
    body=lambda layout, strides: Layout(layout.shape, strides),
)


def _with_strides(graph: Graph, strides: Sequence[Strides]) -> Graph:
    """A copy of `graph` that reads its inputs with these strides, so that no view has to be made contiguous first."""
    inputs = tuple(x if each is None else Value(x.type) for x, each in zip(graph.inputs, strides))
    views = [Node(_restride, (new,), {"strides": each}, (x,)) for new, x, each in zip(inputs, graph.inputs, strides)]
    return replace(graph, inputs=inputs, nodes=(*(x for x in views if x.attrs["strides"] is not None), *graph.nodes))


def _is_one_number(array: np.ndarray) -> bool:
    return array.size == 1 or (array.size > 0 and not any(array.strides))


def _in_elements(value: Value, strides: Any, sizes: tuple[int, ...]) -> Strides:
    """Converts an input's layout, as `_make_plan` takes it, to strides in elements."""
    if isinstance(strides, bool):
        return (0,) * len(value.shape) if strides else None
    if any(stride % value.dtype.itemsize for stride in strides):
        raise DeviceError("the elements of this CuPy array are not aligned; pass a copy of it")
    shape, own = substitute(value.shape, sizes), tuple(stride // value.dtype.itemsize for stride in strides)
    is_dense = 0 in shape or all(a == b or n == 1 for a, b, n in zip(own, Layout.dense(shape).strides, shape))
    return None if is_dense else own


def upload(array: np.ndarray, blocking: bool = False) -> Any:
    """Copies an ndarray to the current device.

    An asynchronous upload is made from a copy, since pinned memory is read after the call returns, when its owner may
    have changed it.
    """
    if not array.ndim:  # CuPy would fill it in as a number, which loses the sign of a zero
        return upload(array[None], blocking)[0]
    return cupy.asarray(array if blocking else array.copy(), order="C", blocking=blocking)


def _extent(value: Value, strides: Strides, sizes: tuple[int, ...]) -> MemoryRange:
    shape = substitute(value.shape, sizes)
    spans = [(size - 1) * stride for size, stride in zip(shape, strides or Layout.dense(shape).strides)]
    return MemoryRange(value.dtype, sum(x for x in spans if x < 0), 0 if 0 in shape else 1 + sum(map(abs, spans)))


class CupyExecutable:
    def __init__(self, graph: Graph, fuse: bool, tiles: bool) -> None:
        self._graph, self._fuse, self._tiles = graph, fuse, tiles
        self._constants: dict[tuple[int, int], tuple[np.ndarray, Any]] = {}
        self._launches = lru_cache(_PLANS_KEPT)(self._make_launches)
        self._parts = lru_cache(_PLANS_KEPT)(self._make_parts)
        self._plan = lru_cache(_PLANS_KEPT)(self._make_plan)

    def run(self, *arrays: Any, sizes: tuple[int, ...] = ()) -> list[Any]:
        TOTALS.native_calls += 1
        return self.launch(arrays, sizes)

    def launch(self, arrays: Sequence[Any], sizes: tuple[int, ...] = ()) -> list[Any]:
        """Runs the stage on its inputs' device.

        If all of `arrays` are on the host, the results are copied there too.
        """
        devices = {x.data.device_id for x in arrays if isinstance(x, cupy.ndarray)}
        if len(devices) > 1:
            names = " and ".join(f"cuda:{device}" for device in sorted(devices))
            raise DeviceError(f"the tensors are on different devices, {names}; move them with .to")
        if not devices:
            return [x.get() for x in self._launch(arrays, sizes)[1]]
        if (device := devices.pop()) == cupy.cuda.get_device_id():
            return self._launch(arrays, sizes)[1]
        with cupy.cuda.Device(device):
            return self._launch(arrays, sizes)[1]

    def _launch(
        self, arrays: Sequence[Any], sizes: tuple[int, ...], after_part: Callable[[], None] | None = None
    ) -> tuple[Plan, list[Any]]:
        layouts = tuple([x.strides if isinstance(x, cupy.ndarray) else _is_one_number(x) for x in arrays])
        device = cupy.cuda.get_device_id()
        plan, types = self._plan(device, sizes, layouts)
        arguments = [
            x.data if type(layout) is tuple else _from_host(x, layout, at in plan.by_value)
            for at, (x, layout) in enumerate(zip(arrays, layouts))
        ]
        outputs = [cupy.ndarray(shape, dtype) for dtype, shape in types]
        try:
            failed = plan.run(device, [*arguments, *[x.data for x in outputs]], after_part)
        except np.linalg.LinAlgError as error:
            self._explain(arrays, sizes, error)
        if failed:
            self._explain(arrays, sizes, IndexError("an index is out of bounds"))
        return plan, outputs

    def _explain(self, arrays: Sequence[Any], sizes: tuple[int, ...], otherwise: Exception) -> NoReturn:
        """Reruns a failed stage in NumPy, whose error names the value at fault.

        If NumPy succeeds, raises `otherwise`.
        """
        evaluate_graph(self._graph, [x.get() if isinstance(x, cupy.ndarray) else x for x in arrays], sizes)
        raise otherwise

    def _make_plan(self, device: int, sizes: tuple[int, ...], layouts: tuple[Any, ...]) -> tuple[Plan, Any]:
        """Plans the stage.

        An input's layout is its strides in bytes or, for a host array, whether it is a single number.
        """
        graph = self._graph

        def constant(array: np.ndarray) -> Any:
            # The upload blocks, since a later call may use another stream.
            if (device, id(array)) not in self._constants:
                self._constants.setdefault((device, id(array)), (array, upload(array, blocking=True)))
            return self._constants[device, id(array)][1]

        strides = tuple(_in_elements(value, layout, sizes) for value, layout in zip(graph.inputs, layouts))
        numbers = frozenset(position for position, layout in enumerate(layouts) if layout is True)
        all_strides = [*strides, *[None] * len(graph.outputs)]
        extents = [_extent(value, each, sizes) for value, each in zip([*graph.inputs, *graph.outputs], all_strides)]

        built_in = None if self._serves_any_size(strides, sizes) else sizes
        work = self._launches(strides, built_in)
        by_value = numbers - {x.buffer.argument for each in work for x in each.operands if _is_read_in_memory(each, x)}
        parts = self._parts(device, strides, built_in, by_value)
        if as_graph := self._tiles and is_worth_a_graph(parts, extents):
            # The arguments of a captured graph's kernels are fixed, so numbers are copied to memory along with the
            # arrays.
            parts, by_value = self._parts(device, strides, built_in, frozenset()), numbers
        plan = Plan(parts, sizes, Arguments(len(graph.inputs), by_value), extents, as_graph, constant)
        return plan, [substitute(x.type, sizes) for x in graph.outputs]

    def _serves_any_size(self, strides: tuple[Strides, ...], sizes: tuple[int, ...]) -> bool:
        """Whether the launches that were fused with symbolic sizes can serve these sizes.

        If so, all sizes share kernels.
        """
        with suppress(UndecidedError):
            return all(0 not in substitute(shape, sizes) for shape in {x.shape for x in self._launches(strides, None)})
        return False

    def _make_launches(self, strides: tuple[Strides, ...], sizes: tuple[int, ...] | None) -> list[Launch]:
        graph = _with_strides(self._graph, strides)
        return launches(graph if sizes is None else with_sizes(graph, sizes), self._fuse)

    def _make_parts(
        self, device: int, strides: tuple[Strides, ...], sizes: tuple[int, ...] | None, by_value: frozenset[int]
    ) -> Sequence[Part]:
        work = self._launches(strides, sizes)
        return fused_parts(work, Arguments(len(strides), by_value), card_of(device)) if self._tiles else work

    def profile(self, *arrays: Any) -> list[KernelCost]:
        device = next((x.data.device_id for x in arrays if isinstance(x, cupy.ndarray)), None)
        with cupy.cuda.Device(device):
            arrays = tuple(x if isinstance(x, cupy.ndarray) else upload(x) for x in arrays)
            runs = [self._timed(arrays) for _ in range(_PROFILED_RUNS)]
        return min(runs, key=lambda costs: sum(cost.seconds for cost in costs))

    def _timed(self, arrays: Sequence[Any]) -> list[KernelCost]:
        events = []

        def mark() -> None:
            events.append(cupy.cuda.Event())
            events[-1].record()

        mark()
        plan, _ = self._launch(arrays, (), mark)
        events[-1].synchronize()
        seconds = [cupy.cuda.get_elapsed_time(start, end) / 1e3 for start, end in pairwise(events)]
        return [_cost(part, time) for part, time in zip(plan.parts, seconds)]


def _is_read_in_memory(launch: Launch, access: Access) -> bool:
    return bool(access.indirect) or not isinstance(launch, Loop)


def _from_host(array: np.ndarray, is_one_number: Any, by_value: bool) -> Any:
    if is_one_number:
        number = array.flat[0]
        return number if by_value else upload(np.array(number)).data
    return upload(array).data


def _cost(part: Part, seconds: float) -> KernelCost:
    if isinstance(part, FusedKernel):
        flops = sum(_cost(launch, 0).flops for launch in part.launches)
        moved = sum(access.buffer.nbytes for access in part.operands)
        return KernelCost(part.title, seconds, flops, moved, any(isinstance(x, Product) for x in part.launches))
    name, operations = describe(part)
    moved = sum(part.footprint(access) for access in part.operands)
    return KernelCost(name, seconds, operations * part.points, moved, isinstance(part, Product))


def cupy_backend(graph: Graph, results: int, fuse: bool) -> Executable:
    tiles = os.environ.get("STAGEJIT_CUDA_TILES") or "0"
    if tiles not in ("0", "1"):
        raise ValueError(f"STAGEJIT_CUDA_TILES must be 1 or 0, not {tiles!r}")
    return CupyExecutable(graph, fuse, tiles=fuse and tiles == "1")

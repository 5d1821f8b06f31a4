"""The back ends by name. One that needs an extra is imported when it is first asked for."""

from functools import cache
from importlib import import_module

from stagejit.backends.interface import Backend, Executable
from stagejit.backends.segments import in_segments
from stagejit.devices import library_for
from stagejit.errors import DeviceError
from stagejit.fuse.lowering import lower
from stagejit.ir.graph import Graph
from stagejit.stages.loops.counted_call import counted_call
from stagejit.stages.loops.primitive import scan

_BACKENDS = {
    "cpu": ("stagejit.backends.cpu.sized", "cpu_backend"),
    "numpy": ("stagejit.backends.reference", "ReferenceExecutable"),
    "cupy": ("stagejit.backends.cupy.executable", "cupy_backend"),
    "jax": ("stagejit.backends.jax.executable", "jax_backend"),
}
# The loops that each back end compiles. Python runs any other, and calls its compiled body.
_CONTROL_FLOW = {"cpu": (scan, counted_call), "numpy": (scan, counted_call), "jax": (scan,)}


@cache
def _loaded(name: str) -> Backend:
    module, attribute = _BACKENDS[name]
    return getattr(import_module(module), attribute)


def check_backend(name: str | None) -> str | None:
    """Validates the name, and imports the back end. If that can't run here, the error says what to install."""
    if name is not None:
        if not isinstance(name, str) or name not in _BACKENDS:
            raise ValueError(f"there is no back end {name!r}; choose one of {', '.join(map(repr, _BACKENDS))}")
        _loaded(name)
    return name


def backend_for(device: str, asked: str | None) -> str:
    """Chooses the back end for data on `device`. Any back end takes host data, but a device's data needs its own."""
    library = library_for(device)
    if library and asked not in (None, library.backend):
        raise DeviceError(f"backend={asked!r} can't run tensors on {device}; leave it out, or use .to('cpu')")
    return asked or (library.backend if library else "cpu")


def build(name: str | None, graph: Graph, results: int, optimize: bool) -> Executable:
    name = name or "cpu"
    return in_segments(_loaded(name), _CONTROL_FLOW.get(name, ()), lower(graph, optimize), results, optimize)

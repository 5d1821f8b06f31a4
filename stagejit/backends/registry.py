"""The back ends by name."""

from stagejit.backends.cpu.sized import cpu_backend
from stagejit.backends.interface import Backend, Executable
from stagejit.backends.reference import ReferenceExecutable
from stagejit.backends.segments import SegmentedExecutable
from stagejit.fuse.lowering import lower
from stagejit.ir.graph import Graph
from stagejit.ir.primitive import Family

_BACKENDS: dict[str, Backend] = {"cpu": cpu_backend, "numpy": ReferenceExecutable}


def check_backend(name: str | None) -> str:
    if name is not None and name not in _BACKENDS:
        raise ValueError(f"there is no back end {name!r}; choose one of {', '.join(map(repr, _BACKENDS))}")
    return name or "cpu"


def build(name: str, graph: Graph, results: int, optimize: bool) -> Executable:
    lowered = lower(graph, optimize)
    if any(node.family is Family.OPAQUE for node in lowered.nodes):
        return SegmentedExecutable(_BACKENDS[name], lowered, optimize)
    return _BACKENDS[name](lowered, results, optimize)

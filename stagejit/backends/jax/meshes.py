"""Leaves every choice of sharding inside a stage to XLA's partitioner.

On `Explicit` mesh axes JAX wants a sharding spelled out for each product and gather. So a stage runs on the
same mesh with `Auto` axes, and its outputs get the caller's mesh back. Neither step moves any data.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding


@cache
def _automatic(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def _mesh_of(array: Any) -> Mesh | None:
    sharding: Any = getattr(array, "sharding", None)
    return sharding.mesh if type(sharding) is NamedSharding else None


def _relabelled(array: Any, mesh: Mesh) -> Any:
    return jax.device_put(array, NamedSharding(mesh, array.sharding.spec))


def call_partitioned(function: Callable[..., Any], arrays: Sequence[Any]) -> tuple[Sequence[Any], Any]:
    """Calls the jitted `function`, which gives outputs and a success flag, with the mesh's axes made `Auto`."""
    meshes = list(map(_mesh_of, arrays))
    explicit = next((mesh for mesh in meshes if mesh is not None and mesh.explicit_axes), None)
    if explicit is None:
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return function(*arrays)
        explicit = jax.sharding.get_mesh()
    with jax.set_mesh(_automatic(explicit)):
        outputs, flag = function(*[_relabelled(x, _automatic(m)) if m else x for x, m in zip(arrays, meshes)])
    return [_relabelled(x, explicit) if _mesh_of(x) else x for x in outputs], flag

"""Run by test_sharding.py, since JAX's devices are fixed when it starts. Arguments: none, or a port and a rank."""

import copy
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from harness import as_tensors, assert_close, hit
from jax.sharding import AxisType, PartitionSpec
from jaxlib import _jax

import stagejit as sj
from stagejit.eager.handle import read

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import burgers_sharded as example


def join(port, rank):
    # Left alone, Gloo would listen on whatever the host's name resolves to.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.config.update("jax_enable_preemption_service", False)
    example.join(f"127.0.0.1:{port}", "2", rank)


def assert_shards(tensor, expected, mesh, parts):
    array, expected = read(tensor).data, np.asarray(expected)
    assert array.sharding.mesh == mesh
    for shard in array.addressable_shards:
        assert shard.data.size * parts == expected.size
        assert_close(np.asarray(shard.data), expected[shard.index], 1e-10)


def check_gradients(mesh):
    """Against the eager tape on the host."""
    weights, coordinates = example.problem(1, 32, np.float64)
    host_params, host_points = as_tensors(weights), as_tensors(coordinates)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(example, "network", example.network.__wrapped__)
        host_residual = example.residual(host_params, *host_points)
    expected = sj.grad((host_residual**2).mean(), [*host_params, *host_points])

    params, points = example.placed(weights, mesh), example.placed(coordinates, mesh, "rows")
    example.network.graph_for(params, *points)
    with hit(example.network):
        residual = example.residual(params, *points)
    assert_shards(residual, host_residual.detach(), mesh, mesh.size)
    (residual**2).mean().backward()
    for at, (x, wanted) in enumerate(zip([*params, *points], expected, strict=True)):
        assert_shards(x.grad, wanted, mesh, 1 if at < len(params) else mesh.size)
    return points[0], host_points[0].numpy()


def check_eager_work(mesh, x, host):
    assert_shards(copy.deepcopy(x), host, mesh, mesh.size)
    assert_shards(np.ones_like(x) * x, host, mesh, mesh.size)
    cubes = sj.interop.from_jax(lambda x: x**3)(x)
    (slope,) = sj.grad(cubes, x, np.ones(32), create_graph=True)
    assert_shards(sj.grad(slope.sum(), x)[0], 6 * host, mesh, mesh.size)
    assert_shards(sj.grad((2 * x).sum(), x)[0], np.full(x.shape, 2.0), mesh, mesh.size)
    assert_close(x[np.array([0, -1])].sum(), host[[0, -1]].sum())
    with pytest.raises(IndexError, match="32"):
        x[sj.tensor([0, 32], device="jax")]


def check_to_jax(mesh):
    x = jax.device_put(np.arange(8.0), jax.NamedSharding(mesh, PartitionSpec("rows")))
    slope = jax.jit(jax.grad(sj.interop.to_jax(lambda x: (x @ x) * x.sum())))(x)
    assert_shards(sj.tensor(slope), 56 * np.arange(8) + 140, mesh, mesh.size)


def main():
    if sys.argv[1:]:
        join(*sys.argv[1:])
    assert jax.device_count() == 4
    explicit, auto = (jax.make_mesh((4,), ("rows",), (kind,)) for kind in (AxisType.Explicit, AxisType.Auto))
    with jax.enable_x64(True):
        check_eager_work(explicit, *check_gradients(explicit))
        if not sys.argv[1:]:
            check_eager_work(auto, *check_gradients(auto))
            with jax.set_mesh(explicit):
                check_eager_work(explicit, *check_gradients(explicit))
                check_to_jax(explicit)
            check_to_jax(explicit)
            check_to_jax(auto)
    losses = example.train(explicit, 1, 8, 3)  # float32, without x64 mode
    assert losses[2] < losses[1] < losses[0]
    print(f"agreed in {jax.process_count()} process(es)")


if __name__ == "__main__":
    main()

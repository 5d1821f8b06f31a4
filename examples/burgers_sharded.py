"""A network learns Burgers' equation, as in burgers.py, from points that are spread over all of JAX's devices.

XLA partitions each stage, and sums the gradients by the weights. For four devices on one CPU:

    JAX_NUM_CPU_DEVICES=4 python examples/burgers_sharded.py --quick
"""

import argparse
from itertools import pairwise

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import stagejit as sj

VISCOSITY = 0.01 / np.pi


@sj.compile(nderivs=3)
def network(params: list[sj.Tensor], x: sj.Tensor, t: sj.Tensor) -> sj.Tensor:
    """u(x, t), in a form that meets the initial and boundary conditions whatever the weights."""
    h = np.stack([x, 2.0 * t - 1.0], axis=1)
    for w, b in zip(params[:-2:2], params[1:-2:2]):
        h = np.tanh(h @ w + b)
    return t * (1.0 - x * x) * (h @ params[-2] + params[-1])[:, 0] - np.sin(np.pi * x)


def residual(params: list[sj.Tensor], x: sj.Tensor, t: sj.Tensor) -> sj.Tensor:
    u = network(params, x, t)
    u_x, u_t = sj.grad(u.sum(), [x, t], create_graph=True)
    (u_xx,) = sj.grad(u_x.sum(), [x], create_graph=True)
    return u_t + u * u_x - VISCOSITY * u_xx


def problem(layers: int, rows: int, dtype: type = np.float32) -> list[list[np.ndarray]]:
    """The initial weights, and the x and t at which the equation is imposed."""
    rng, weights = np.random.default_rng(0), []
    for fan_in, fan_out in pairwise([2, *[20] * layers, 1]):
        weights += [rng.normal(scale=np.sqrt(2 / (fan_in + fan_out)), size=(fan_in, fan_out)), np.zeros(fan_out)]
    points = [rng.uniform(-1.0, 1.0, rows), rng.uniform(0.0, 1.0, rows)]
    return [[array.astype(dtype) for array in arrays] for arrays in (weights, points)]


def join(address: str, count: str, rank: str) -> None:
    """Process 0 listens at `address`."""
    jax.distributed.initialize(
        address, int(count), int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def placed(arrays: list[np.ndarray], mesh: Mesh, *axes: str) -> list[sj.Tensor]:
    """Split by rows over `axes`, or else replicated. Each process passes whole arrays, and keeps its part."""
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    shards = [jax.make_array_from_callback(array.shape, sharding, array.__getitem__) for array in arrays]
    return [sj.tensor(array, requires_grad=True) for array in shards]


def train(mesh: Mesh, layers: int, rows_per_device: int, steps: int) -> list[float]:
    weights, coordinates = problem(layers, rows_per_device * mesh.size)
    params, points = placed(weights, mesh), placed(coordinates, mesh, "rows")
    optimizer = sj.optim.Adam(params, lr=5e-3)

    @sj.compile
    def step() -> sj.Tensor:
        loss = (residual(params, *points) ** 2).mean()
        for parameter, gradient in zip(params, sj.grad(loss, params)):
            parameter.grad = gradient
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return [step().item() for _ in range(steps)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="train briefly, to a rough answer")
    parser.add_argument("--join", nargs=3, metavar=("HOST:PORT", "COUNT", "RANK"), help="run as one of COUNT processes")
    args = parser.parse_args()
    if args.join:
        join(*args.join)
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    losses = train(mesh, 3, 150, 300) if args.quick else train(mesh, 4, 1000, 5000)
    if jax.process_index() == 0:
        print(f"{mesh.size} device(s) in {jax.process_count()} process(es): loss {losses[0]:.2e} -> {losses[-1]:.2e}")


if __name__ == "__main__":
    main()

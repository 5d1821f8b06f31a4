"""The Burgers network of burgers.py, trained on points whose rows are spread over all of JAX's devices.

XLA partitions each stage, and sums the gradients by the weights. For four devices on one CPU:

    JAX_NUM_CPU_DEVICES=4 python examples/burgers_sharded.py --quick
"""

import argparse

import burgers
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import stagejit as sj

network = sj.compile(burgers.network, nderivs=3)


def join(address: str, count: str, rank: str) -> None:
    """Process 0 listens at `address`."""
    jax.distributed.initialize(
        address, int(count), int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def placed(array: np.ndarray, mesh: Mesh, *axes: str, requires_grad: bool = False) -> sj.Tensor:
    """Split by rows over `axes`, or else replicated. Each process passes the whole array, and keeps its part."""
    shards = jax.make_array_from_callback(array.shape, NamedSharding(mesh, PartitionSpec(*axes)), array.__getitem__)
    return sj.tensor(shards, requires_grad=requires_grad)


def problem(mesh: Mesh, settings: burgers.Settings, dtype: type = np.float32) -> list[list[sj.Tensor]]:
    """The weights; x, t and u on the edges; and x and t inside. Rows that wouldn't divide evenly are dropped."""
    rng = np.random.default_rng(0)
    params = [placed(x.numpy(), mesh, requires_grad=True) for x in burgers.initial_params(rng, settings.layers, dtype)]
    data, points = (x[:, x.shape[1] % mesh.size :].astype(dtype) for x in burgers.training_points(rng, settings))
    inside = [placed(x, mesh, "rows", requires_grad=True) for x in points]
    return [params, [placed(x, mesh, "rows") for x in data], inside]


def residual(params: list[sj.Tensor], x: sj.Tensor, t: sj.Tensor) -> sj.Tensor:
    u = network(params, x, t)
    u_x, u_t = sj.grad(u.sum(), [x, t], create_graph=True)
    (u_xx,) = sj.grad(u_x.sum(), [x], create_graph=True)
    return u_t + u * u_x - burgers.VISCOSITY * u_xx


def loss(params: list[sj.Tensor], data: list[sj.Tensor], points: list[sj.Tensor]) -> sj.Tensor:
    return ((network(params, *data[:2]) - data[2]) ** 2).mean() + (residual(params, *points) ** 2).mean()


def train(mesh: Mesh, settings: burgers.Settings, steps: int) -> list[float]:
    params, data, points = problem(mesh, settings)
    optimizer = sj.optim.Adam(params, lr=5e-3)

    @sj.compile
    def step() -> sj.Tensor:
        total = loss(params, data, points)
        for parameter, gradient in zip(params, sj.grad(total, params)):
            parameter.grad = gradient
        optimizer.step()
        optimizer.zero_grad()
        return total.detach()

    return [step().item() for _ in range(steps)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="train briefly, to a rough answer")
    parser.add_argument("--join", nargs=3, metavar=("HOST:PORT", "COUNT", "RANK"), help="run as one of COUNT processes")
    args = parser.parse_args()
    if args.join:
        join(*args.join)
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    losses = train(mesh, burgers.QUICK, 200) if args.quick else train(mesh, burgers.DEMO, 5000)
    if jax.process_index() == 0:
        print(f"{mesh.size} device(s) in {jax.process_count()} process(es): loss {losses[0]:.2e} -> {losses[-1]:.2e}")


if __name__ == "__main__":
    main()

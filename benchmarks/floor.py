"""How far each whole compiled step is from the least time that the machine allows.

The floor is the longer of two times: the step's matrix-product FLOPs at the best rate that BLAS
reaches on large matrices, and the bytes of its inputs and outputs at the rate of a plain copy.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from measuring import Trial, in_new_process, load_workload, parse_arguments, save, workload_parser

import stagejit as sj

SMALLEST_COPY_BYTES = 2**20  # below this, Python's overhead would hide the rate


def peak_flops_per_second(dtype: str, rounds: int) -> float:
    rates = []
    for size in (512, 1024, 2048):
        a, b, out = np.random.default_rng(0).normal(size=(3, size, size)).astype(dtype)
        for _ in range(rounds):
            start = time.perf_counter()
            np.matmul(a, b, out=out)
            rates.append(2 * size**3 / (time.perf_counter() - start))
    return max(rates)


def copied_bytes_per_second(footprint: int, rounds: int) -> float:
    """Bytes read plus bytes written, on every core, over as much memory as the step touches: caches count."""
    threads = sj.get_num_threads()
    buffers = np.ones((threads, 2, max(footprint, SMALLEST_COPY_BYTES) // (2 * threads)), np.uint8)
    copies = max(2**28 // buffers.nbytes, 1)

    def copy(pair: np.ndarray) -> None:
        for _ in range(copies):
            np.copyto(pair[0], pair[1])

    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(rounds):
            start = time.perf_counter()
            list(pool.map(copy, buffers))
            times.append(time.perf_counter() - start)
    return copies * buffers.nbytes / min(times)


def measure_step(source: str, name: str, rounds: int) -> dict[str, float]:
    trial = Trial(load_workload(source, name), "sj-whole")
    batch = trial.batches[0]
    loss, gradients = trial.step(trial.params, batch)
    step = min(trial.round_seconds() for _ in range(rounds))
    arrays = [x.numpy() for x in (*trial.params, *batch, loss, *gradients) if x is not None]
    kernels = trial.step.profile(trial.params, batch).kernels
    return {
        "step_ms": 1e3 * step,
        "flops": sum(kernel.flops for kernel in kernels if kernel.is_product),
        "bytes": sum(array.nbytes for array in arrays),
    }


def main() -> None:
    parser = workload_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    args = parse_arguments(parser)
    dtypes = {name: load_workload(args.source, name).dtype for name in args.workloads}
    peaks = {dtype: in_new_process(peak_flops_per_second, dtype, args.rounds) for dtype in set(dtypes.values())}
    results = {}
    for name in args.workloads:
        row = results[name] = in_new_process(measure_step, args.source, name, args.rounds)
        row["flops_per_s"] = peaks[dtypes[name]]
        row["bytes_per_s"] = copied_bytes_per_second(row["bytes"], args.rounds)
        row["floor_ms"] = 1e3 * max(row["flops"] / row["flops_per_s"], row["bytes"] / row["bytes_per_s"])
        print(f"{name:10} step {row['step_ms']:8.3f} ms, floor {row['floor_ms']:8.3f} ms", flush=True)
    save(results, args.json)


if __name__ == "__main__":
    main()

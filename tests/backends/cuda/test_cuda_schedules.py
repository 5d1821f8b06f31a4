"""How a stage is divided into launches on CUDA: tiles, single blocks and graphs."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import fake_cupy
import numpy as np
import pytest
import toolchain
from fake_cupy import counting
from harness import assert_close, assert_same, hit, normal, on_hits

import stagejit as sj
from stagejit.ir.graph import GraphBuilder
from stagejit.ir.types import Type
from stagejit.ops.indexing import gather

cupy = fake_cupy.needed()
pytest.importorskip("resource", reason="the benchmarks measure memory as Unix does")
sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "benchmarks"))
gpu, launches, measuring, workloads = map(importlib.import_module, ["gpu", "launches", "measuring", "workloads"])
del sys.path[0]
executable, schedule = (importlib.import_module(f"stagejit.backends.cupy.{x}") for x in ("executable", "schedule"))

MOST_LAUNCHES = {"pinn": 12, "maml": 4, "lstm": 24, "forces": 12}
MOST_LAUNCHES |= dict.fromkeys(["flow", "poisson", "kuramoto", "plate", "elastic"], 16)


@pytest.fixture(autouse=True)
def with_tiles(monkeypatch):
    monkeypatch.setenv("STAGEJIT_CUDA_TILES", "1")


def on_device(*arrays):
    return [sj.tensor(x, device="cuda") for x in arrays]


@pytest.mark.parametrize("name", MOST_LAUNCHES)
def test_a_whole_step_takes_few_launches(name):
    planned = launches.plan_step(name, "sj-whole", "sm_80")
    assert 0 < planned.launches <= MOST_LAUNCHES[name]
    assert 0 < planned.shared_bytes <= launches.CARDS["sm_80"].shared_bytes


@pytest.mark.skipif(not toolchain.nvrtc(), reason="the package nvidia-cuda-nvrtc is not installed")
@pytest.mark.parametrize(("name", "architecture"), [("pinn", "sm_90"), ("forces", "sm_80")])
def test_the_assembler_spills_no_registers(name, architecture):
    """`make bench-launches` reports this for every workload on both cards, which takes minutes."""
    assert launches.spilled_bytes(launches.plan_step(name, "sj-whole", architecture), architecture) == 0


@pytest.mark.skipif(not toolchain.nvrtc(), reason="the package nvidia-cuda-nvrtc is not installed")
def test_spilled_registers_are_noticed():
    loads = "".join(f"float x{n} = a[{n}];" for n in range(100))
    stores = "".join(f"a[{n}] = x{n};" for n in reversed(range(100)))
    source = f'extern "C" __global__ __launch_bounds__(1024) void f(volatile float* a) {{ {loads} {stores} }}'
    assert toolchain.spilled_bytes(source, (), "sm_90") > 0


SMALLER = {
    "pinn": {"params": lambda rng: workloads.layers(rng, 2, 20, 20, 1), "batch": workloads.normals((1003, 2))},
    "forces": {"batch": lambda rng: workloads.atoms(rng, 37, 9)},
    "lstm": {"batch": workloads.normals((7, 64), (7, 64), *[(7, 32)] * 2)},
    "plate": {"params": lambda rng: workloads.layers(rng, 2, 12, 1), "batch": workloads.normals((601, 2))},
}


@pytest.mark.parametrize("name", SMALLER)
def test_workloads_of_ragged_sizes_agree_with_eager(name, monkeypatch):
    workload = replace(gpu.WORKLOADS[name], **SMALLER[name])
    monkeypatch.setitem(gpu.WORKLOADS, name, workload)
    monkeypatch.setattr(gpu, "with_more_rows", lambda workload, _: workload)
    trial = gpu.DeviceTrial(name, 1, "sj-whole")
    trial.call_seconds()
    with hit(trial.queue_step):
        found = trial.values()
    tolerance = {"float32": 1e-4, "float64": 1e-11}[workload.dtype]
    for got, want in zip(found, measuring.Trial(workload, "sj-eager").values()):
        assert np.linalg.norm(got - want) < tolerance * np.linalg.norm(want)


def two_layers(x, first, second):
    hidden = np.tanh(np.tanh(x @ first) @ second)
    return np.sin(hidden) @ second.T, x.T @ hidden


def test_a_steady_call_allocates_only_its_outputs():
    arrays = normal(700, 8), normal(8, 16), normal(16, 16) / 4
    f, tensors = on_hits(two_layers, "cupy"), on_device(*arrays)
    f(*tensors)
    with counting(allocations=2, uploads=0, downloads=0, products=0):
        results = f(*tensors)
    for result, expected in zip(results, two_layers(*arrays)):
        assert_close(result, expected, 1e-11)


def test_one_kernel_serves_any_number_of_rows():
    f, weights = sj.compile(two_layers), (normal(8, 16), normal(16, 16) / 4)
    for rows in (700, 701):
        f(*on_device(normal(rows, 8), *weights))
    compiled = sj.counters().kernels_compiled
    for rows in (2, 37, 1501):
        tensors = on_device(normal(rows, 8), *weights)
        with hit(f):
            results = f(*tensors)
        for result, expected in zip(results, two_layers(normal(rows, 8), *weights)):
            assert_close(result, expected, 1e-11)
    assert sj.counters().kernels_compiled == compiled


@pytest.mark.parametrize(("limit", "value"), [("_MOST_MEMBERS", 4), ("MOST_POINTERS", 4)])
def test_a_region_too_long_for_one_kernel_is_split(limit, value, monkeypatch):
    arrays = normal(700, 8), normal(8, 16), normal(16, 16) / 4
    split, parts = schedule.fused_parts, []
    monkeypatch.setattr(executable, "fused_parts", lambda *args: parts.append(split(*args)) or parts[-1])
    on_hits(two_layers, "cupy")(*on_device(*arrays))
    monkeypatch.setattr(schedule, limit, value)
    for result, expected in zip(on_hits(two_layers, "cupy")(*on_device(*arrays)), two_layers(*arrays)):
        assert_close(result, expected, 1e-11)
    assert len(parts[-1]) > len(parts[0])


@pytest.mark.parametrize("order", [1, -1])
def test_integer_products_of_different_lengths_add_into_one_sum(order):
    def total(x, y):
        pairs = [(x[:, :2] + 1, y[:, :2] * 2), ((x * 3).reshape(-1, 2), (x + y).reshape(-1, 2))]
        first, second = [left.T @ right for left, right in pairs[::order]]
        return first + second

    arrays = np.random.default_rng(0).integers(-9, 9, (2, 3000, 16))
    assert_same(on_hits(total, "cupy")(*on_device(*arrays)), total(*arrays))


def test_a_tile_reads_its_rows_backwards():
    x, *weights = normal(1203, 10), normal(5, 8), normal(8, 8) / 3
    on_card = on_device(x, *weights)
    results = on_hits(two_layers, "cupy")(on_card[0][::-1, 1::2], *on_card[1:])
    for result, expected in zip(results, two_layers(x[::-1, 1::2], *weights)):
        assert_close(result, expected, 1e-11)


def test_a_fused_gather_reaches_the_end_of_a_table_that_32_bits_cannot_index():
    """The stage is built directly, since a tensor would copy the table."""
    table, last = cupy.ndarray((2**28 + 2, 8), np.int8), np.arange(16, dtype=np.int8).reshape(2, 8)
    table[-2:], index = cupy.asarray(last), np.array([-1, -2, -1])
    builder = GraphBuilder()
    source, positions = (builder.input(Type(x.dtype, x.shape)) for x in (table, index))
    graph = builder.finish([builder(gather, builder(gather, source, positions), positions)])
    with counting(launches=1):
        (found,) = executable.CupyExecutable(graph, fuse=True, tiles=True).run(table, cupy.asarray(index))
    assert_same(found.get(), last[index][index])


def wide_branches(x, w, scale, index):
    """Its products are too wide for tiles, so it takes many launches, some of which need nothing of each other."""
    left, right = x, x[::-1]
    for _ in range(3):
        left, right = np.tanh(left @ w) * scale, np.cos(right @ w.T)
    return left[index] + right[index], left.T @ right


def test_a_graph_replays_new_arguments_wherever_they_lie():
    f = on_hits(wide_branches, "cupy")
    for seed in range(5):
        x, w, index = normal(40, 300, seed=seed), normal(150, 150, seed=seed) / 12, np.array([seed, -1, 7])
        on_card = on_device(x, w, index)
        with counting(graphs=int(seed >= 2)):
            results = f(on_card[0][:, ::-2], on_card[1].T, sj.tensor(1.0 + seed), on_card[2])
        for result, expected in zip(results, wide_branches(x[:, ::-2], w.T, 1.0 + seed, index)):
            assert_close(result, expected, 1e-11)
    arguments = on_card[0][:, ::-2], on_card[1].T, sj.tensor(5.0)
    with counting(graphs=1), pytest.raises(IndexError, match="40"):
        f(*arguments, *on_device(np.array([0, 40, 1])))
    assert_close(f(*arguments, on_card[2])[0], results[0], 0)


def test_capturing_a_graph_leaves_the_callers_stream_current():
    f, arrays = on_hits(wide_branches, "cupy"), (normal(40, 150), normal(150, 150) / 12, np.array(2.0), np.arange(3))
    before, own = cupy.cuda.get_current_stream(), cupy.cuda.Stream(non_blocking=True).use()
    try:
        with counting(graphs=1):
            results = [f(*on_device(*arrays)) for _ in range(3)][-1]
        assert cupy.cuda.get_current_stream().ptr == own.ptr
        assert_close(results[0], wide_branches(*arrays)[0], 1e-11)
    finally:
        before.use()


def test_threads_replay_graphs_of_their_own():
    f, shared = sj.compile(wide_branches), (normal(150, 150) / 12, np.array(2.0), np.arange(3))
    f(*on_device(normal(40, 150), *shared))

    def work(seed):
        for turn in range(4):
            arrays = normal(40, 150, seed=10 * seed + turn), *shared
            assert_close(f(*on_device(*arrays))[0], wide_branches(*arrays)[0], 1e-11)

    with hit(f, calls=8), ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))


def test_the_switch_takes_only_one_or_zero(monkeypatch):
    monkeypatch.setenv("STAGEJIT_CUDA_TILES", "yes")
    with pytest.raises(ValueError, match="STAGEJIT_CUDA_TILES must be 1 or 0"):
        sj.compile(np.tanh)(*on_device(normal(3)))


def test_the_summary_compares_with_the_faster_peer_and_hides_no_failure():
    def times(**milliseconds):
        return {name.replace("_", "-"): {"step_ms": value} for name, value in milliseconds.items()}

    race = {"a": times(sj_whole=1, jax_jit=8, torch_graphs=9), "b": times(sj_whole=4, jax_jit=3, torch_graphs=2)}
    assert "geometric mean 2.00, worst 0.50" in gpu.summary(race)
    race["b"]["sj-whole"] = {"failed": "it differs"}
    assert "no mean" in gpu.summary(race)

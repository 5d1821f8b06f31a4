"""Tensors that hold CuPy's arrays: the eager tape, devices, DLPack, and the benchmark that uses them."""

import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fake_cupy
import numpy as np
import pytest
from fake_cupy import counting
from harness import as_tensors, assert_close, assert_same, assert_towers_close, gradient_tower, leaf, normal, on_hits

import stagejit as sj
from stagejit.errors import DeviceError

cupy = fake_cupy.needed()
ROOT = Path(__file__).resolve().parents[3]


def network(x, w):
    h = np.tanh(x.T[::-1] @ w)
    return np.concatenate([h[[0, 0, 2]], h.reshape(2, 3).T]).max(0) * 2.5


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_second_derivatives_on_the_device_match_those_on_the_host(compiles):
    arrays, fn = [normal(4, 3), normal(4, 2)], on_hits(network, None) if compiles else network
    tensors = [sj.tensor(x, requires_grad=True, device="cuda") for x in arrays]
    assert_towers_close(gradient_tower(fn, tensors, 2), gradient_tower(network, as_tensors(arrays), 2))
    assert fn(*tensors).device == "cuda:0"
    assert not compiles or "backend: cupy" in fn.compiled.jit_debug_info()


class Cube(sj.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return 3 * x * x * g


def test_branches_custom_functions_and_verify_work_on_the_device():
    branching, opaque = on_hits(lambda x: x * x if x.sum() > 0 else x, None), on_hits(lambda x: Cube.apply(x) + 1, None)
    x = sj.tensor([1.0, 2.0], requires_grad=True, device="cuda")
    assert sj.grad(opaque(branching(x)).sum(), [x])[0].tolist() == [6.0, 192.0]
    assert sj.verify(sj.compile(lambda x: x * x, nderivs=1), (x,)).nderivs == 1


def test_layers_make_their_masks_borders_and_states_on_the_device():
    def outputs(device):
        sj.random.seed(0)
        layers = sj.nn.Dropout(), sj.nn.Conv2d(1, 1, 1, padding=1), sj.nn.Flatten(), sj.nn.LSTMCell(16, 1)
        x = sj.tensor(normal(1, 1, 2, 2), np.float32, device=device)
        return sj.nn.Sequential(*layers).to(device)(x)

    assert_same(outputs("cuda"), outputs("cpu"))


def test_a_gradient_flows_back_through_a_transfer():
    x = leaf([1.0, 2.0])
    there = x.to("cuda")
    (there * there).to("cpu").sum().backward()
    assert (there.device, x.grad.device, x.grad.tolist()) == ("cuda:0", "cpu", [2.0, 4.0])


def test_eager_views_launch_nothing_and_numbers_are_not_uploaded():
    host = normal(4, 6)
    x = sj.tensor(host, device="cuda")
    with counting(launches=0, uploads=0, downloads=0):
        views = x.T[::-2], x.reshape(2, 12)[1], np.broadcast_to(x[1, 2], (3,)), x[2:2]
    assert_same(views, (host.T[::-2], host.reshape(2, 12)[1], np.full(3, host[1, 2]), host[2:2]))
    x * 2.0
    before = sj.counters()
    with counting(launches=1, uploads=0, downloads=0):
        scaled = x * 3.5
    assert sj.counters() == before
    assert_same([scaled, x.T.reshape(-1), x[2:2].sum(0)], [host * 3.5, host.T.reshape(-1), np.zeros(6)])


def test_a_tensor_shares_no_memory_with_the_array_that_it_came_from_or_went_to():
    array = cupy.asarray(np.arange(3.0))
    made, imported = sj.tensor(array), sj.from_dlpack(array)
    exported = cupy.from_dlpack(made)
    array[...] = exported[...] = cupy.asarray(np.zeros(3))
    for tensor in (made, imported, pickle.loads(pickle.dumps(made))):
        assert (tensor.device, tensor.tolist()) == ("cuda:0", [0.0, 1.0, 2.0])
    assert cupy.from_dlpack(made).get().tolist() == [0.0, 1.0, 2.0]
    assert made.__dlpack__(copy=True) is not None  # CuPy itself refuses to copy within a device


def test_a_cupy_array_as_an_argument_chooses_the_back_end():
    result = on_hits(lambda x, y: x * y, None)(cupy.asarray(np.arange(3.0)), np.full(3, 2.0))
    assert (result.device, result.tolist()) == ("cuda:0", [0.0, 2.0, 4.0])


def test_a_write_of_host_data_leaves_a_tensor_on_its_device():
    x = sj.tensor(np.zeros(2), device="cuda")
    np.add(np.ones(2), 1, out=x)
    assert (x.device, x.tolist()) == ("cuda:0", [2.0, 2.0])


def test_loaded_state_and_settled_comparisons_are_on_the_device():
    source, target = sj.nn.Linear(2, 1), sj.nn.Linear(2, 1).to("cuda")
    target.load_state_dict(source.state_dict())
    assert (target.weight.device, target.weight.tolist()) == ("cuda:0", source.weight.tolist())
    less = sj.tensor([1], np.int8, device="cuda") < 1000
    assert (less.device, less.tolist()) == ("cuda:0", [True])


def test_mixed_and_absent_devices_raise():
    host, there = sj.tensor([1.0, 2.0]), sj.tensor([1.0, 2.0], device="cuda")
    for fn in (np.add, sj.compile(lambda x, y: x + y)):
        with pytest.raises(DeviceError, match="different devices"):
            fn(host, there)
    with pytest.raises(DeviceError, match="implicitly"):
        np.asarray(there)
    with pytest.raises(DeviceError, match="no device cuda:99"):
        host.to("cuda:99")


def test_work_runs_on_the_device_of_its_inputs():
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two devices")

    matrix, weights = normal(3, 3), normal(6)

    def fn(x):
        return (x @ matrix).T.reshape(-1) * weights

    compiled = on_hits(fn, None)
    first, second = (sj.tensor(normal(2, 3), requires_grad=True, device=f"cuda:{index}") for index in (0, 1))
    for x, each in [(first, compiled), (second, compiled), (second, fn)]:
        result = each(x)
        (gradient,) = sj.grad(result.sum(), [x])
        assert result.device == gradient.device == x.device
        assert_close(gradient, weights.reshape(3, 2).T @ matrix.T)
    assert cupy.cuda.get_device_id() == 0
    with pytest.raises(DeviceError, match="cuda:0 and cuda:1"):
        first + second


def test_threads_share_a_compiled_function():
    compiled = on_hits(lambda x: (x - x.mean(0)) @ x.T, "cupy")
    arrays = [normal(5, 3, seed=seed) for seed in range(16)]
    compiled(arrays[0])
    with ThreadPoolExecutor(4) as pool:
        for result, x in zip(pool.map(compiled.compiled, arrays), arrays):
            assert_close(result, (x - x.mean(0)) @ x.T)


def test_the_example_in_the_docs_runs(capsys):
    page = (ROOT / "docs" / "cuda.md").read_text("utf-8")
    exec(page.partition("```py\n")[2].partition("```")[0], names := {})
    assert capsys.readouterr().out.startswith("cuda:0")
    assert_close(names["slope"], np.full((8, 3), 2 / np.cosh(3) ** 2))


ASKING = """
import sys, types, stagejit as sj
from stagejit.errors import DeviceError
def no_driver():
    raise RuntimeError("cudaErrorInsufficientDriver")
def no_toolkit():
    raise RuntimeError("failed to load libnvrtc")
def cupy(count, space=types.SimpleNamespace):
    runtime = space(getDeviceCount=count, CUDARuntimeError=RuntimeError)
    return space(cuda=space(runtime=runtime, nvrtc=space(getVersion=no_toolkit)))
for sys.modules["cupy"] in None, cupy(no_driver), cupy(lambda: 1):
    for ask in lambda: sj.compile(abs, backend="cupy"), lambda: sj.tensor([1.0]).to("cuda"):
        try:
            ask()
        except DeviceError as error:
            print(error)
"""


def test_asking_without_cupy_or_a_device_says_what_to_install():
    lines = subprocess.run([sys.executable, "-c", ASKING], capture_output=True, text=True).stdout.splitlines()
    assert ["stagejit[cuda]" in line for line in lines] == [True, True, False, False, False, False]
    assert all("NVIDIA driver" in line and "cudaErrorInsufficientDriver" in line for line in lines[2:4])
    assert all("CUDA Toolkit" in line and "libnvrtc" in line for line in lines[4:])


def test_the_benchmark_checks_its_contestants_and_counts_their_launches(tmp_path):
    """Each contestant has a process of its own, so the stand-in is installed as each one starts."""
    (tmp_path / "sitecustomize.py").write_text("import fake_cupy; fake_cupy.install()")
    path = os.pathsep.join(map(str, [tmp_path, ROOT, ROOT / "tests" / "backends" / "cuda"]))
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", "--json", tmp_path / "gpu.json", "--rounds", "1"]
    command += ["--workloads", "chain_8", "--scales", "2", "--contestants", "sj-whole", "sj-untiled", "sj-eager"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0 and "sj-whole against sj-untiled: geometric mean" in done.stdout, done.stderr
    rows = json.loads((tmp_path / "gpu.json").read_text())["workloads"]["chain_8 x2"]
    assert rows["sj-whole"]["launches"] == 1 < rows["sj-untiled"]["launches"]
    assert all(row["error"] < 1e-12 and row["step_ms"] > 0 for row in rows.values())


def test_a_zero_without_axes_keeps_its_sign_on_the_device():
    assert np.signbit(sj.tensor(-0.0, device="cuda").item())
    assert np.signbit(on_hits(lambda x, i: x[i], "cupy")(np.array([-0.0]), sj.tensor([0], device="cuda")).item())

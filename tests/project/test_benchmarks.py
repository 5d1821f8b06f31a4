"""The benchmarks run, their contestants agree, and the report's arithmetic is right. No test judges a time."""

import importlib.util
import json
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
import quick_xla
import torch_process
from extras import needs

import stagejit as sj

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"
TIMES = "\N{MULTIPLICATION SIGN}"

pytest.importorskip("resource", reason="the benchmarks measure memory as Unix does")
sys.path.insert(0, str(BENCHMARKS))
contestants, measuring, workloads = map(importlib.import_module, ["contestants", "measuring", "workloads"])
WORKLOADS = workloads.WORKLOADS | importlib.import_module("more_workloads").WORKLOADS
SCALED_WORKLOADS = importlib.import_module("scaled_workloads").WORKLOADS
EQUATIONS = importlib.import_module("equations").WORKLOADS | importlib.import_module("more_equations").WORKLOADS
run_science = importlib.import_module("run_science")
sys.path.remove(str(BENCHMARKS))


def script(name, *args, status=0):
    run = subprocess.run([sys.executable, BENCHMARKS / name, *args], capture_output=True, text=True)
    assert run.returncode == status, run.stdout + run.stderr
    return run.stdout + run.stderr


def measure(name, path, *args):
    script(name, "--rounds", "1", "--json", path, *args)
    return json.loads(path.read_text())


def report(*args):
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(StringIO()) as printed:
        patch.syspath_prepend(BENCHMARKS)
        patch.setattr(sys, "argv", ["report.py", *map(str, args)])
        runpy.run_path(str(BENCHMARKS / "report.py"), run_name="__main__")
    return printed.getvalue()


def row(step_ms, first_call_s=1.0, peak_mb=100.0):
    return {"step_ms": step_ms, "first_call_s": first_call_s, "peak_mb": peak_mb, "error": 0.0}


def report_on(race, folder, *args):
    (folder / "race.json").write_text(json.dumps(race))
    return report(folder / "race.json", *args).replace(TIMES, "x")


@pytest.mark.parametrize("name", WORKLOADS)
def test_compiled_steps_agree_with_eager(name):
    workload = WORKLOADS[name]
    tolerance = {"float32": 1e-4, "float64": 1e-11}[workload.dtype]
    expected = measuring.Trial(workload, "sj-eager").values()
    for contestant in ("sj-staged", "sj-whole"):
        for got, want in zip(measuring.Trial(workload, contestant).values(), expected):
            assert np.linalg.norm(got - want) < tolerance * np.linalg.norm(want), contestant


@pytest.mark.parametrize("name", SCALED_WORKLOADS)
def test_scale_one_is_the_original_workload_and_ten_is_larger(name):
    def shapes(workload):
        rng = np.random.default_rng(0)
        return [array.shape for array in workload.params(rng) + workload.batch(rng)]

    small, large = (shapes(SCALED_WORKLOADS[name](scale)) for scale in (1, 10))
    assert small == shapes(WORKLOADS[name.split("_")[0]])
    assert len(large) > 7 * len(small) or large[-1][0] == 10 * small[-1][0]


def assert_same_step(workload, contestant, reference):
    for got, want in zip(*(measuring.Trial(workload, each).values() for each in (contestant, reference))):
        assert np.linalg.norm(got - want) < 1e-4 * np.linalg.norm(want)


@pytest.fixture
def jax_in_this_process(monkeypatch):
    """A contestant sets JAX's x64 mode for the whole process."""
    config = pytest.importorskip("jax").config
    quick_xla.compile_quickly(monkeypatch)
    was_x64 = config.jax_enable_x64
    yield
    config.update("jax_enable_x64", was_x64)


@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.usefixtures("jax_in_this_process")
def test_scan_computes_the_same_step(name):
    assert contestants.takes_part("jax-scan", WORKLOADS[name])
    assert_same_step(WORKLOADS[name], "jax-scan", "sj-eager")


@pytest.mark.parametrize("name", run_science.PROGRAMS)
@pytest.mark.usefixtures("jax_in_this_process")
def test_the_scientific_programs_agree_with_jax(name):
    ours, before = run_science.ScienceTrial(name, "sj-whole"), sj.counters().native_calls
    for got, want in zip(ours.values(), run_science.ScienceTrial(name, "jax-jit").values()):
        assert np.linalg.norm(got - want) < 1e-7 * np.linalg.norm(want)
    assert sj.counters().native_calls > before


@pytest.mark.parametrize("name", ["lstm", "forces"])
def test_the_pytorch_back_end_computes_the_same_step(name):
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    expected, before = measuring.Trial(WORKLOADS[name], "torch-eager").values(), sj.counters().native_calls
    for got, want in zip(measuring.Trial(WORKLOADS[name], "sj-torch").values(), expected):
        assert np.linalg.norm(got - want) < 1e-4 * np.linalg.norm(want)
    assert sj.counters().native_calls > before


def on_few_rows(name):
    workload = EQUATIONS[name]
    return replace(workload, batch=lambda rng: [x[:12] if len(x) > 100 else x for x in workload.batch(rng)])


@pytest.mark.parametrize("name", EQUATIONS)
def test_compiled_equations_agree_with_eager(name):
    before = sj.counters().native_calls
    assert_same_step(on_few_rows(name), "sj-whole", "sj-eager")
    assert sj.counters().native_calls > before


@pytest.mark.parametrize("name", ["stream", "heat", "cahn", "options"])
@needs("torch")
def test_each_idiom_on_the_tape_agrees_with_pytorch(name):
    assert_same_step(on_few_rows(name), "sj-eager", "torch-eager")


@pytest.mark.parametrize("contestant", ["jax-jit", "jax-forward", "jax-jet"])
@pytest.mark.usefixtures("jax_in_this_process")
def test_the_idioms_of_jax_solve_the_same_equation(contestant):
    def one_gated_layer(rng):
        return [*workloads.layers(rng, 2, 8), *workloads.layers(rng, 2, 8), *workloads.layers(rng, 2, 8, 1)]

    assert contestants.takes_part(contestant, EQUATIONS["kdv"])
    assert_same_step(replace(on_few_rows("kdv"), params=one_gated_layer), contestant, "sj-eager")


@needs("jax", "matplotlib")
def test_a_race_against_jax_is_checked_and_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", quick_xla.FLAGS)
    entrants, path = ["jax-forward", "sj-whole"], tmp_path / "race.json"
    rows = measure("run.py", path, "--source", "equations", "--workloads", "flow", "--contestants", *entrants)["flow"]
    assert set(rows["jax-forward"]) == {"step_ms", "first_call_s", "peak_mb", "error"}
    assert rows["jax-forward"]["error"] < 1e-4
    assert "| `sj-whole` against JAX's forward modes |" in script("report.py", path)


def test_high_orders_match_their_formula(tmp_path):
    script("high_orders.py", "--orders", "4", "--json", tmp_path / "orders.json")
    assert json.loads((tmp_path / "orders.json").read_text())["4"]["error"] < 1e-12


def test_deepxde_trains_through_the_back_end(tmp_path):
    if not importlib.util.find_spec("deepxde"):
        pytest.skip("DeepXDE is not installed")
    path = tmp_path / "deepxde.json"
    torch_process.output_of(BENCHMARKS / "deepxde_burgers.py", "--iterations", "5", "--rounds", "1", "--json", path)
    figures = json.loads(path.read_text())
    assert figures["native_calls"] >= 5 * 7  # the stages of a third derivative
    assert figures["left_to_pytorch"] == []
    assert figures["weights_error"] < 1e-4


def test_unknown_workload_is_refused():
    assert "has no workload pin;" in script("run.py", "--workloads", "pin", status=2)


@needs("jax")
def test_only_the_empty_cache_needs_llvm(tmp_path):
    path = tmp_path / "first_calls.json"
    rows = measure("first_calls.py", path, "--workloads", "chain_8")["chain_8"]
    assert rows["cold"]["kernels_compiled"] > 0
    assert rows["warm"]["kernels_compiled"] == 0
    assert "| `chain_8` |" in report("--first-calls", path)


@needs("matplotlib")
def test_scaling_measures_both_sizes(tmp_path):
    path = tmp_path / "scaling.json"
    rows = measure("scaling.py", path, "--workloads", "lstm_rows", "--contestants", "sj-staged")["lstm_rows"]
    assert [size["scale"] for size in rows["sj-staged"]] == [1, 10]
    assert "| `lstm_rows` | `sj-staged` |" in report("--scaling", path)


@needs("matplotlib")
def test_floor_counts_products_and_bytes(tmp_path):
    path = tmp_path / "floor.json"
    rows = measure("floor.py", path, "--workloads", "chain_1m", "maml")
    assert rows["chain_1m"]["flops"] == 0
    assert rows["chain_1m"]["bytes"] == 4 * (3 * 2**20 + 1)  # x, y, y's gradient and the loss
    assert rows["maml"]["flops"] > 6 * 2 * 10 * 40 * 40  # more than the six forward passes
    assert "| `maml` |" in report("--floor", path)


@needs("matplotlib")
def test_report_takes_the_best_peer_of_each_workload(tmp_path):
    race = {
        "a": {"sj-whole": row(1.0, peak_mb=50.0), "jax-jit": row(8.0), "torch-eager": row(9.0, peak_mb=75.0)},
        "b": {"sj-whole": row(4.0), "jax-jit": row(8.0), "torch-eager": row(2.0, peak_mb=600.0)},
    }
    text = report_on(race, tmp_path, "--chart", tmp_path / "chart.svg")
    assert "| `sj-whole` against the fastest peer | 2.00x | 0.500x | 8.00x | 0.500x |" in text
    assert "| Memory against the leanest peer | 1.22x | 1.00x | 1.50x | 1.00x |" in text
    assert "| `b` | 4.00 | 8.00 | **2.00** |" in text
    assert "8.00" in (tmp_path / "chart.svg").read_text()


@needs("matplotlib")
def test_report_gives_no_mean_over_a_failure(tmp_path):
    race = {
        "a": {"sj-whole": row(1.0), "jax-jit": row(3.0)},
        "b": {"sj-whole": row(1.0) | {"failed": "differs"}, "jax-jit": row(3.0)},
    }
    text = report_on(race, tmp_path).replace("\N{EN DASH}", "-")
    assert "| `sj-whole` against the fastest peer | - | - | 3.00x | - |" in text
    assert "`sj-whole` failed on `b`: differs" in text

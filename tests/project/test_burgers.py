"""The Burgers example: its exact solution, its gradient, and a short run from the command line."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from extras import needs, optional
from harness import assert_close, on_hits

import stagejit as sj

image = optional("matplotlib.image")
pytestmark = needs("matplotlib", "threadpoolctl", "tqdm")

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples" / "burgers.py"
PUBLISHED = ROOT.parent / "shared" / "data" / "burgers_shock.mat"


@pytest.fixture(scope="module")
def burgers():
    spec = importlib.util.spec_from_file_location("burgers", EXAMPLE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_example(*args):
    return subprocess.run([sys.executable, EXAMPLE, *args], capture_output=True, text=True)


@pytest.mark.skipif(
    not PUBLISHED.exists(), reason="the published solution, ../shared/data/burgers_shock.mat, is absent"
)
def test_exact_solution_matches_the_published_one(burgers):
    data = scipy.io.loadmat(PUBLISHED)
    x, t = np.meshgrid(data["x"].ravel(), data["t"].ravel(), indexing="ij")
    np.testing.assert_allclose(burgers.exact_solution(x, t), data["usol"], rtol=0, atol=1e-9)


def test_exact_solution_solves_the_equation(burgers):
    _, (x, t) = burgers.training_points(np.random.default_rng(0), burgers.QUICK)
    u, h = burgers.exact_solution, 1e-6
    u_t = (u(x, t + h) - u(x, t - h)) / (2 * h)
    u_x = (u(x + h, t) - u(x - h, t)) / (2 * h)
    u_xx = (u(x + h, t) - 2 * u(x, t) + u(x - h, t)) / h**2
    np.testing.assert_allclose(u_t + u(x, t) * u_x, burgers.VISCOSITY * u_xx, atol=1e-3)


def test_the_papers_data_lie_on_the_edges_and_obey_the_conditions(burgers):
    rng = np.random.default_rng(0)
    (x, t, u), points = burgers.training_points(rng, burgers.PAPER)
    assert (len(set(zip(x, t))), points.shape) == (100, (2, 10_000))
    assert ((t == 0) | (abs(x) == 1)).all()
    np.testing.assert_allclose(u, burgers.exact_solution(x, t), atol=1e-12)
    assert sum(x.size for x in burgers.network(rng, burgers.PAPER.layers).parameters()) == 3021


def test_the_constrained_form_meets_the_conditions_whatever_the_weights(burgers):
    x, t = np.array([-0.7, 0.2, -1.0, 1.0]), np.array([0.0, 0.0, 0.4, 0.9])
    u = burgers.solution(burgers.network(np.random.default_rng(0), 2), x, t, constrained=True)
    assert_close(u, burgers.exact_solution(x, t))


def test_compiled_gradient_matches_eager_and_finite_differences(burgers):
    rng = np.random.default_rng(0)
    net = burgers.network(rng, 2).astype(np.float64)
    params = list(net.parameters())
    points = [sj.tensor(x) for x in burgers.training_points(rng, burgers.QUICK._replace(data_points=20))]
    burgers.loss_and_gradient(net, *points)
    eager = [x.grad for x in params]
    on_hits(burgers.loss_and_gradient, "cpu")(net, *points)
    for parameter, expected in zip(params, eager):
        assert parameter.grad is not expected
        assert_close(parameter.grad, expected, 1e-9)

    steps = [1e-6 * rng.normal(size=x.shape) for x in params]

    def loss_after(multiple):
        for parameter, step in zip(params, steps):
            parameter.data = parameter.data + multiple * step
        return burgers.loss_and_gradient(net, *points).item()

    above, below = loss_after(1), loss_after(-2)
    assert (above - below) / 2 == pytest.approx(sum((x * step).sum().item() for x, step in zip(eager, steps)), rel=1e-6)


def test_quick_run_learns_and_saves_a_plot(tmp_path):
    run = run_example("--quick", "--seed", "1", "--output", tmp_path / "plot.png")
    assert run.returncode == 0, run.stderr
    assert float(re.search(r"relative L2 error: (\S+)", run.stdout)[1]) < 0.45  # u(x, 0) alone gives 0.59
    assert "speed-up over eager" in run.stdout
    assert image.imread(tmp_path / "plot.png").std() > 0


def test_missing_output_folder_is_refused_before_training(burgers, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["burgers", "--output", str(tmp_path / "absent" / "plot.png")])
    with pytest.raises(SystemExit, match="2"):
        burgers.main()
    assert "no folder" in capsys.readouterr().err

"""The Burgers example: its exact solution, its gradient, and a short run from the command line."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import scipy.io

import stagejit as sj

ROOT = Path(__file__).resolve().parents[1]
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
    x, t = burgers.collocation_points(np.random.default_rng(0), 200)
    u, h = burgers.exact_solution, 1e-6
    u_t = (u(x, t + h) - u(x, t - h)) / (2 * h)
    u_x = (u(x + h, t) - u(x - h, t)) / (2 * h)
    u_xx = (u(x + h, t) - 2 * u(x, t) + u(x - h, t)) / h**2
    np.testing.assert_allclose(u_t + u(x, t) * u_x, burgers.VISCOSITY * u_xx, atol=1e-3)


def test_network_meets_the_conditions_whatever_its_weights(burgers):
    params = burgers.as_params(burgers.initial_weights(np.random.default_rng(0)))
    x, t = np.array([-0.7, 0.2, -1.0, 1.0]), np.array([0.0, 0.0, 0.4, 0.9])
    with sj.no_grad():
        u = burgers.network(params, x, t).numpy()
    np.testing.assert_allclose(u, burgers.exact_solution(x, t), atol=1e-12)


def test_compiled_gradient_matches_eager_and_finite_differences(burgers):
    rng = np.random.default_rng(0)
    weights, points = burgers.initial_weights(rng), burgers.collocation_points(rng, 150)
    _, gradient = burgers.loss_and_gradient(burgers.network, points, weights)
    _, eager = burgers.loss_and_gradient(burgers.network.__wrapped__, points, weights)
    np.testing.assert_allclose(gradient, eager, rtol=1e-9, atol=1e-12)

    step = 1e-6 * rng.normal(size=weights.shape)
    above, below = (burgers.loss_and_gradient(burgers.network, points, weights + x)[0] for x in (step, -step))
    assert (above - below) / 2 == pytest.approx(gradient @ step, rel=1e-6)
    assert "fallback" not in burgers.network.jit_debug_info()


def test_quick_run_learns_and_saves_a_plot(tmp_path):
    run = run_example("--quick", "--seed", "1", "--output", tmp_path / "plot.png")
    assert run.returncode == 0, run.stderr
    assert float(re.search(r"relative L2 error: (\S+)", run.stdout)[1]) < 0.45  # u(x, 0) alone gives 0.59
    assert "speed-up over eager" in run.stdout
    assert matplotlib.image.imread(tmp_path / "plot.png").std() > 0


def test_missing_output_folder_is_refused_before_training(tmp_path):
    run = run_example("--output", tmp_path / "absent" / "plot.png")
    assert run.returncode == 2
    assert "no folder" in run.stderr

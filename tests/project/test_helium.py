"""The helium example: its mathematics on a wave function that can be solved by hand, and its quick run.

For psi = exp(-z (r1 + r2)), the energy is z^2 - 27 z / 8.
"""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from extras import needs, optional
from harness import normal, on_hits

import stagejit as sj

image = optional("matplotlib.image")
pytestmark = needs("matplotlib", "tqdm")


def load():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).resolve().parents[2] / "examples" / "helium.py")))


@pytest.fixture(scope="module")
def helium():
    return load()


def hydrogen_like(helium, z):
    return lambda positions: -z * helium.distances(positions)[..., :2].sum(-1)


def test_the_local_energy_matches_its_formula(helium):
    z, positions = 1.5, normal(7, 6)
    first, second = positions[:, :3], positions[:, 3:]
    r1, r2, r12 = (np.linalg.norm(x, axis=1) for x in (first, second, first - second))
    log_psi = hydrogen_like(helium, z)
    energies = on_hits(lambda x: helium.local_energy(log_psi, x), "cpu", nderivs=0)(sj.tensor(positions))
    np.testing.assert_allclose(energies.numpy(), -(z**2) + (z - 2) * (1 / r1 + 1 / r2) + 1 / r12, rtol=1e-11)


def test_the_sampled_energy_and_its_gradient_match_the_exact_ones(helium):
    z = sj.tensor(np.float32(1.5), requires_grad=True)
    log_psi = hydrogen_like(helium, z)
    walkers = helium.Walkers(log_psi, 8192, sj.random.default_rng(0))
    energy, error = helium.evaluate(log_psi, walkers, 20)
    assert abs(energy - (1.5**2 - 27 * 1.5 / 8)) < 4 * error < 0.02

    positions = np.concatenate([walkers.advance() for _ in range(10)])
    with sj.no_grad():
        energies = helium.local_energy(log_psi, positions)
    (slope,) = sj.grad(helium.surrogate_loss(log_psi, positions, energies), [z])
    assert slope.item() == pytest.approx(2 * 1.5 - 27 / 8, abs=0.04)


def test_the_standard_error_is_the_spread_of_repeated_evaluations(helium, monkeypatch):
    """Short moves make successive positions so correlated that an error from single positions would be far too low."""
    monkeypatch.setitem(helium.evaluate.__globals__, "MOVE_SIZE", 0.1)
    log_psi, rng = hydrogen_like(helium, 27 / 16), sj.random.default_rng(0)
    energies, errors = np.transpose([helium.evaluate(log_psi, helium.Walkers(log_psi, 64, rng), 30) for _ in range(16)])
    assert 0.55 < energies.std(ddof=1) / np.sqrt(np.mean(errors**2)) < 1.6


@pytest.mark.parametrize("meeting", [[0, 0, 0, 0.3, 0.8, -0.2], [0.3, 0.8, -0.2, 0.3, 0.8, -0.2]])
def test_the_wave_function_is_symmetric_and_its_energy_is_finite_where_particles_meet(helium, meeting):
    sj.random.seed(0)
    log_psi = helium.WaveFunction(8)
    positions = sj.tensor(np.add(meeting, np.outer([1e-4, 1e-6], [1, 2, 2, 0, 0, 0])))
    with sj.no_grad():
        near, nearer = helium.local_energy(log_psi, positions).tolist()
        np.testing.assert_allclose(log_psi(positions).numpy(), log_psi(np.roll(positions, 3, 1)).numpy(), rtol=1e-12)
    assert nearer == pytest.approx(near, abs=0.01)  # without the right cusp, they would differ by about 1e5


def test_a_quick_run_ends_within_three_millihartree(monkeypatch, capsys, tmp_path):
    compiled, compile_ = [], sj.compile

    def noting(fn=None, **options):
        if fn is None:
            return lambda fn: noting(fn, **options)
        compiled.append(compile_(fn, **options))
        return compiled[-1]

    monkeypatch.setattr(sj, "compile", noting)
    monkeypatch.setattr(sys, "argv", ["helium", "--quick", "--seed", "1", "--output", str(tmp_path / "plot.png")])
    load().main()
    energy, error = map(float, re.search(r"energy (\S+) \+- (\S+)", capsys.readouterr().out).groups())
    assert abs(energy + 2.90372) < 3e-3 and error < 1e-3
    assert [fn.__name__ for fn in compiled] == ["metropolis", "step", "<lambda>"]
    assert all(fn.misses <= 2 and fn.hits > 90 and "fallback" not in str(fn.jit_debug_info()) for fn in compiled)
    assert image.imread(tmp_path / "plot.png").std() > 0

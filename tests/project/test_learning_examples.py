"""The examples of MAML, a force field and a gradient penalty: their mathematics, and their quick runs."""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from extras import needs, optional
from harness import assert_close, normal
from scipy.spatial.transform import Rotation

import stagejit as sj

ase, ase_io, morse = map(optional, ["ase", "ase.io", "ase.calculators.morse"])
image = optional("matplotlib.image")
pytestmark = needs("ase", "matplotlib", "tqdm")

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
MOLECULES = EXAMPLES.parents[2] / "shared" / "data" / "molecules"


def load(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


@pytest.fixture
def quick_run(monkeypatch, capsys, tmp_path):
    """Gives what an example prints, once each of its training steps is seen to have been traced just once."""

    def run(name, *args):
        compiled, compile_, plot = [], sj.compile, tmp_path / "plot.png"
        monkeypatch.setattr(sj, "compile", lambda *a, **k: compiled.append(compile_(*a, **k)) or compiled[-1])
        monkeypatch.setattr(sys, "argv", [name, *map(str, args), "--quick", "--seed", "1", "--output", str(plot)])
        before = sj.counters().native_calls
        load(name).main()
        steps = [fn for fn in compiled if fn.__name__ == "step"]
        assert steps and all(step.misses == 1 and step.hits > 90 for step in steps)
        assert sj.counters().native_calls > before + sum(step.hits for step in steps)
        assert not any("fallback" in str(fn.jit_debug_info()) for fn in compiled)
        assert image.imread(plot).std() > 0
        return capsys.readouterr().out

    return run


def figures(pattern, output):
    return [float(x) for x in re.search(pattern, output).groups()]


def test_maml_adapts_better_than_a_pretrained_network(quick_run):
    output = quick_run("maml")
    ours, theirs = figures(r"MAML (\S+), pretrained (\S+),", output)
    assert ours < theirs / 2 and theirs < 3  # the best function that doesn't adapt gives about 3
    assert 0.001 < figures(r"best step size: (\S+)", output)[0] < 0.3  # inside the range that is searched


def test_mamls_gradient_holds_the_second_order_terms():
    maml, rng = load("maml"), np.random.default_rng(0)
    weights = [w.detach().numpy().astype(float) for w in maml.initial_weights(rng)]
    tasks, moves = maml.held_out_tasks(rng, 3).numpy().astype(float), [1e-7 * normal(*w.shape) for w in weights]

    def looped(sign):
        moved = [w + sign * move for w, move in zip(weights, moves)]
        return np.mean([maml.error(maml.adapted(moved, task[:10], 0.01), task[10:]) for task in tasks])

    gradients = sj.func.grad(maml.error_after_step)(weights, tasks, 0.01)
    assert sum(map(np.vdot, gradients, moves)) == pytest.approx((looped(1) - looped(-1)) / 2, rel=1e-6)


def test_the_critic_is_verified_and_its_gradient_norms_approach_one(quick_run):
    output = quick_run("critic")
    assert "verified loss_and_norms" in output
    mean, deviation = figures(r"after training: (\S+), standard deviation (\S+)", output)
    assert figures(r"before training: (\S+),", output)[0] < 0.2
    assert abs(mean - 1) < 0.1 and deviation < 0.1
    assert figures(r"higher by (\S+)", output)[0] > 0.5


def write_molecules(path, count, formulas=("CO", "OH2", "CH2O"), **options):
    """Shaken tetrahedra and their parts, held together by Morse bonds."""
    corners, rng = 0.35 * np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]), np.random.default_rng(count)
    molecules = [ase.Atoms(formulas[i % len(formulas)], **options) for i in range(count)]
    for atoms in molecules:
        atoms.positions = rng.normal(corners[: len(atoms)], 0.07)
        atoms.calc = morse.MorsePotential(rho0=2.0)
        atoms.get_forces()
    ase_io.write(path, molecules)
    return path


def test_the_force_field_learns_molecules_of_mixed_sizes(quick_run, tmp_path):
    train, test = write_molecules(tmp_path / "train.xyz", 300), write_molecules(tmp_path / "test.xyz", 20, ["OH2"])
    error, of_zero = figures(r"test force MAE: (\S+) .*zero: (\S+)\)", quick_run("force_field", train, "--test", test))
    assert of_zero == pytest.approx(np.mean([abs(x.get_forces()) for x in ase_io.read(test, ":")]), abs=1e-3)
    assert error < of_zero / 5


@pytest.mark.skipif(not MOLECULES.exists(), reason="the molecules, ../shared/data/molecules, are absent")
def test_the_force_field_learns_ethanol_from_the_file_with_methanol(quick_run):
    output = quick_run("force_field", MOLECULES / "train_eth_meth.xyz", "--test", MOLECULES / "test_MD.xyz")
    error, of_zero = figures(r"test force MAE: (\S+) .*zero: (\S+)\)", output)
    assert of_zero == 0.878 and error < 0.15


def test_forces_are_the_energys_slope_and_follow_rotation_renumbering_and_padding():
    model = load("force_field").ForceField(np.array([1.0, 6.0]), 4, 2).astype(np.float64)
    numbers, positions = np.array([1.0, 6.0, 1.0, 6.0]), normal(4, 3)

    def forces(numbers, positions, padding=0):
        table = np.pad(np.column_stack([numbers, positions]), [(0, padding), (0, 0)])
        return model(table[None]).detach().numpy()[0]

    plain, order, turn = forces(numbers, positions), [2, 3, 1, 0], Rotation.from_rotvec([0.3, -1.0, 0.5]).as_matrix()
    moved = forces(numbers[order], positions[order] @ turn + 1.0, padding=2)
    assert_close(moved, np.pad(plain[order] @ turn, [(0, 2), (0, 0)]))
    move = 1e-5 * normal(4, 3, seed=1)
    above, below = model.energy(np.stack([numbers] * 2), np.stack([positions + move, positions - move])).tolist()
    assert abs(plain).max() > 1e-4 and np.vdot(plain, move) == pytest.approx((below - above) / 2, rel=1e-6)


def test_the_force_field_refuses_files_that_it_cannot_use(quick_run, tmp_path, capsys):
    ase_io.write(tmp_path / "bare.xyz", ase.Atoms("H"))
    (tmp_path / "text.xyz").write_text("no molecule\n")
    good = write_molecules(tmp_path / "good.xyz", 20)
    for args, message in [
        ([tmp_path / "absent.xyz"], "absent.xyz"),
        ([tmp_path / "text.xyz"], "xyz header"),
        ([tmp_path / "bare.xyz"], "with forces"),
        ([write_molecules(tmp_path / "crystal.xyz", 1, cell=[9, 9, 9], pbc=True)], "periodic"),
        ([write_molecules(tmp_path / "few.xyz", 3)], "at least 20"),
        ([good, "--test", write_molecules(tmp_path / "nitrogen.xyz", 1, ["N2"])], "doesn't see: [7]"),
    ]:
        with pytest.raises(SystemExit):
            quick_run("force_field", *args)
        assert message in capsys.readouterr().err

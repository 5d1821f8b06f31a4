"""Short runs of three examples, from the command line."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from extras import needs, optional

image = optional("matplotlib.image")
pytestmark = needs("matplotlib", "tqdm")

ROOT = Path(__file__).resolve().parents[2]
NIST = ROOT.parent / "shared" / "data" / "nist"


def run_example(name, *args):
    return subprocess.run([sys.executable, ROOT / "examples" / f"{name}.py", *args], capture_output=True, text=True)


def quick_output(name, folder, *args):
    run = run_example(name, *args, "--quick", "--output", folder / "plot.png")
    assert run.returncode == 0, run.stderr
    assert "Warning" not in run.stderr
    assert image.imread(folder / "plot.png").std() > 0
    return run.stdout


def test_the_hamiltonian_network_conserves_energy_and_the_plain_one_does_not(tmp_path):
    output = quick_output("hamiltonian", tmp_path)
    ours, theirs = map(float, re.search(r"t = 100: Hamiltonian (\S+), plain (\S+),", output).groups())
    assert 0 < ours < min(1e-3, theirs / 30)
    assert float(re.search(r"held-out velocity MSE: .*Hamiltonian (\S+)", output)[1]) < 0.05  # zero gives 0.7


def test_the_lotka_volterra_fit_finds_the_truth_within_its_standard_errors(tmp_path):
    rows = re.findall(r"(\S+) +(\S+) \+/- (\S+)", quick_output("lotka_volterra", tmp_path))
    assert len(rows) == 6
    for truth, estimate, error in ([float(x) for x in row] for row in rows):
        assert abs(estimate - truth) < 3 * error < truth


@pytest.mark.skipif(not NIST.exists(), reason="NIST's problems, ../shared/data/nist, are absent")
def test_nist_fits_reach_nine_certified_digits(tmp_path):
    assert "4 of 4 have 9 from both starts" in quick_output("nist", tmp_path, NIST)


def test_nist_names_the_files_that_it_lacks(tmp_path):
    run = run_example("nist", tmp_path)
    assert run.returncode == 2
    assert "lacks Bennett5.dat" in run.stderr

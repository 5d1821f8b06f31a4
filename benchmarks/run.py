"""Time the workloads side by side and check that the contestants agree.

Each contestant lives in a process of its own, so that thread pools don't collide. They take
turns, and each is given the median of its best round, so that a noisy machine hurts all alike.
Calls rotate over several batches. stagejit starts with an empty disk cache.
"""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from contestants import BASELINE_FOLDER, CONTESTANTS, takes_part
from measuring import Trial, load_workload, parse_arguments, save, workload_parser
from racing import Entrant, exit_if_we_failed, race


def trial_of(source: str, name: str, contestant: str) -> Trial:
    return Trial(load_workload(source, name), contestant)


def export(revision: str, folder: str) -> None:
    """Writes the package as it was at a git revision into `folder`, for `sj-baseline`."""
    root = Path(__file__).resolve().parents[1]
    archive = subprocess.run(["git", "archive", revision, "stagejit"], cwd=root, check=True, stdout=subprocess.PIPE)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    os.environ[BASELINE_FOLDER] = folder


def main() -> None:
    parser = workload_parser(__doc__)
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--baseline", metavar="REVISION", help="a git revision, which runs as `sj-baseline`")
    args = parse_arguments(parser)
    if args.baseline:
        folder = tempfile.TemporaryDirectory()  # removed when `main` returns
        export(args.baseline, folder.name)
    results = {}
    print(f"{'workload':10} {'contestant':14} {'step ms':>9} {'first call s':>13} {'peak MB':>8} {'error':>8}")
    for name in args.workloads:
        workload = load_workload(args.source, name)
        entrants = [
            Entrant(name, contestant, partial(trial_of, args.source, name, contestant))
            for contestant in args.contestants
            if takes_part(contestant, workload)
        ]
        results |= race(entrants, args.rounds)
        for contestant, row in results[name].items():
            figures = row.get("failed") or (
                f"{row['step_ms']:9.3f} {row['first_call_s']:13.2f} {row['peak_mb']:8.0f} {row['error']:8.0e}"
            )
            print(f"{name:10} {contestant:14} {figures}", flush=True)
        save(results, args.json)
    exit_if_we_failed(results)


if __name__ == "__main__":
    main()

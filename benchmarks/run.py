"""Time the workloads side by side and check that the contestants agree.

Each contestant lives in a process of its own, so that thread pools don't collide. They take
turns, and each is given the median of its best round, so that a noisy machine hurts all alike.
Calls rotate over several batches. stagejit starts with an empty disk cache.
"""

import sys
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from contestants import CONTESTANTS, takes_part
from measuring import SPAWN, Trial, load_workload, parse_arguments, peak_mb, save, set_environment, workload_parser

TOLERANCE = {"float32": 1e-3, "float64": 1e-9}


def serve(pipe: Connection, source: str, name: str, contestant: str) -> None:
    try:
        trial = Trial(load_workload(source, name), contestant)
        first_reply = (trial.call_seconds(), *trial.values())
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {str(error)[:200]}")
        return
    pipe.send(first_reply)
    while pipe.recv():
        pipe.send(trial.round_seconds())
    pipe.send(peak_mb())


def race(source: str, name: str, contestants: list[str], rounds: int, caches: str) -> dict[str, dict[str, Any]]:
    """Rows of figures by contestant; the last one that runs is the reference for the values."""
    workload = load_workload(source, name)
    rows, pipes, values = {}, {}, {}
    for contestant in (x for x in contestants if takes_part(x, workload)):
        set_environment(contestant, tempfile.mkdtemp(dir=caches))
        pipe, far_end = SPAWN.Pipe()
        SPAWN.Process(target=serve, args=(far_end, source, name, contestant)).start()
        far_end.close()
        reply = pipe.recv()
        if isinstance(reply, str):
            rows[contestant] = {"failed": reply}
        else:
            rows[contestant] = {"first_call_s": reply[0]}
            pipes[contestant], values[contestant] = pipe, reply[1:]
    times = {contestant: [] for contestant in pipes}
    for _ in range(rounds):
        for contestant, pipe in pipes.items():
            time.sleep(0.15)  # the previous contestant's threads stop spinning
            pipe.send(True)
            times[contestant].append(pipe.recv())
    for contestant, pipe in pipes.items():
        pipe.send(False)
        pairs = zip(values[contestant], list(values.values())[-1])
        error = float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))
        step_ms = 1e3 * min(times[contestant], default=float("nan"))
        rows[contestant] |= {"step_ms": step_ms, "peak_mb": pipe.recv(), "error": error}
        if not error <= TOLERANCE[workload.dtype]:
            rows[contestant]["failed"] = f"differs from the reference by {error:.1e}"
    return rows


def main() -> None:
    parser = workload_parser(__doc__)
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--rounds", type=int, default=7)
    args = parse_arguments(parser)
    results = {}
    print(f"{'workload':10} {'contestant':14} {'step ms':>9} {'first call s':>13} {'peak MB':>8} {'error':>8}")
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as caches:
            results[name] = race(args.source, name, args.contestants, args.rounds, caches)
        for contestant, row in results[name].items():
            figures = row.get("failed") or (
                f"{row['step_ms']:9.3f} {row['first_call_s']:13.2f} {row['peak_mb']:8.0f} {row['error']:8.0e}"
            )
            print(f"{name:10} {contestant:14} {figures}", flush=True)
        save(results, args.json)
    if any("failed" in row for rows in results.values() for x, row in rows.items() if x.startswith("sj-")):
        sys.exit("stagejit failed on a workload")


if __name__ == "__main__":
    main()

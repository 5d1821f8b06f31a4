"""How step time, compile time and memory grow at ten times the rows, and ten times the graph's length.

Each size runs in a new process with an empty disk cache. Compile time is the first call less one
step. Added memory is how far the calls raise the process's peak, the compiler's own needs included.
"""

import importlib
import tempfile

from contestants import CONTESTANTS, JAX_IDIOMS
from measuring import Trial, in_new_process, parse_arguments, peak_mb, save, set_environment, workload_parser

SCALES = (1, 10)


def measure(source: str, name: str, scale: int, contestant: str, rounds: int) -> dict[str, float]:
    trial = Trial(importlib.import_module(source).WORKLOADS[name](scale), contestant)
    idle_mb = peak_mb()
    first_call = trial.call_seconds()
    step = min(trial.round_seconds() for _ in range(rounds))
    return {
        "scale": scale,
        "step_ms": 1e3 * step,
        "compile_s": first_call - step,
        "peak_mb": peak_mb(),
        "added_mb": peak_mb() - idle_mb,
    }


def main() -> None:
    parser = workload_parser(__doc__, source="scaled_workloads")
    choices = [contestant for contestant in CONTESTANTS if contestant not in ("sj-baseline", *JAX_IDIOMS)]
    parser.add_argument("--contestants", nargs="+", choices=choices, default=["sj-staged", "sj-whole"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parse_arguments(parser)
    results = {name: {contestant: [] for contestant in args.contestants} for name in args.workloads}
    for name in args.workloads:
        for contestant, rows in results[name].items():
            for scale in SCALES:
                with tempfile.TemporaryDirectory() as cache:
                    set_environment(contestant, cache)
                    row = in_new_process(measure, args.source, name, scale, contestant, args.rounds)
                rows.append(row)
                figures = f"step {row['step_ms']:8.2f} ms, compile {row['compile_s']:5.2f} s, +{row['added_mb']:.0f} MB"
                print(f"{name:10} {contestant:10} {scale:2}x: {figures}", flush=True)
    save(results, args.json)


if __name__ == "__main__":
    main()

"""Time the workloads on 1, 2, 4, ... of this machine's cores, beside the peers on the same cores. Linux only.

Each contestant's process is confined to its cores, and chooses its own number of threads.
"""

import os
from functools import partial

from contestants import CONTESTANTS
from measuring import parse_arguments, save, workload_parser
from racing import Entrant, exit_if_we_failed, race
from run import trial_of


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))
    parser = workload_parser(__doc__)
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=["sj-whole", "torch-eager", "jax-jit"])
    parser.add_argument("--cores", nargs="+", type=int, default=[1 << n for n in range(len(cores).bit_length())])
    parser.add_argument("--rounds", type=int, default=3)
    args = parse_arguments(parser)
    if not 1 <= min(args.cores) <= max(args.cores) <= len(cores):
        parser.error(f"--cores must be between 1 and {len(cores)}")
    entrants = []
    for position, name in enumerate(args.workloads):
        for count in args.cores:
            first = position % (len(cores) // count) * count  # so that the workloads can compile at the same time
            own = cores[first : first + count]
            entrants += [
                Entrant(name, f"{x}/{count}", partial(trial_of, args.source, name, x), own) for x in args.contestants
            ]
    results = race(entrants, args.rounds, together=True)
    save(results, args.json)
    print(f"{'step ms':10} {'cores:':14}", *(f"{count:9}" for count in args.cores))
    for name, rows in results.items():
        for contestant in args.contestants:
            own_rows = [rows[f"{contestant}/{count}"] for count in args.cores]
            figures = [f"{'failed':>9}" if "failed" in row else f"{row['step_ms']:9.3f}" for row in own_rows]
            print(f"{name:10} {contestant:14}", *figures)
    exit_if_we_failed(results)


if __name__ == "__main__":
    main()

"""Time the first call of a whole compiled step, each in a new process.

stagejit runs with an empty disk cache, then again with the cache that this left, beside `jax.jit`.
"""

import tempfile

from measuring import Trial, in_new_process, load_workload, parse_arguments, save, set_environment, workload_parser


def first_call(source: str, name: str, contestant: str) -> dict[str, float]:
    figures = {"seconds": Trial(load_workload(source, name), contestant).call_seconds()}
    if contestant.startswith("sj-"):
        import stagejit as sj

        figures["kernels_compiled"] = sj.counters().kernels_compiled
    return figures


def first_calls(source: str, name: str) -> dict[str, dict[str, float]]:
    rows = {}
    with tempfile.TemporaryDirectory() as cache:
        for label, contestant in [("cold", "sj-whole"), ("warm", "sj-whole"), ("jax-jit", "jax-jit")]:
            set_environment(contestant, cache)
            rows[label] = in_new_process(first_call, source, name, contestant)
    return rows


def main() -> None:
    parser = workload_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the best of this many")
    args = parse_arguments(parser)
    results = {}
    for name in args.workloads:
        rounds = [first_calls(args.source, name) for _ in range(args.rounds)]
        results[name] = {x: min((rows[x] for rows in rounds), key=lambda row: row["seconds"]) for x in rounds[0]}
        for label, row in results[name].items():
            kernels = f", {row['kernels_compiled']} kernels compiled" if "kernels_compiled" in row else ""
            print(f"{name:10} {label:8} {row['seconds']:6.3f} s{kernels}", flush=True)
    save(results, args.json)


if __name__ == "__main__":
    main()

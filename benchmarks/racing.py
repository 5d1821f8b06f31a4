"""Times contestants side by side, each in a process of its own, and checks that they agree."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
from measuring import SPAWN, Trial, set_environment
from ratios import Race


class Entrant(NamedTuple):
    workload: str
    contestant: str
    make_trial: Callable[[], Trial]  # it is called in the entrant's process
    cores: Sequence[int] = ()  # to which that process is confined


def _serve(pipe: Connection, make_trial: Callable[[], Trial]) -> None:
    try:
        trial = make_trial()
        first_reply = (trial.call_seconds(), trial.tolerance)
        trial.call_seconds(1)
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {str(error)[:200]}")
        return
    pipe.send(first_reply)
    while pipe.recv():
        pipe.send(trial.round_seconds())
    pipe.send(trial.last_figures())
    pipe.send(trial.values())  # by now from the code that was timed, since backward passes are compiled as they repeat


class _Runner:
    """The parent's side of one entrant's process."""

    def __init__(self, entrant: Entrant, caches: str) -> None:
        set_environment(entrant.contestant, tempfile.mkdtemp(dir=caches))
        self.pipe, far_end = SPAWN.Pipe()
        self.process = SPAWN.Process(target=_serve, args=(far_end, entrant.make_trial))
        self.process.start()
        if entrant.cores:  # before it has imported a library, which would count the cores
            os.sched_setaffinity(self.process.pid, entrant.cores)
        far_end.close()
        self.entrant, self.started = entrant, time.monotonic()
        self.row: dict[str, Any] = {}
        self.times: list[float] = []

    def await_first_call(self, patience: float | None) -> None:
        try:
            is_in_time = self.pipe.poll(patience and max(0, self.started + patience - time.monotonic()))
            reply = self.pipe.recv() if is_in_time else f"its first call took more than {patience:.0f} s"
        except EOFError:
            reply = "its process died"
        if isinstance(reply, str):
            self.row["failed"] = reply
            self.process.kill()
        else:
            self.row["first_call_s"], self.tolerance = reply

    def ask(self, for_another_round: bool) -> Any:
        self.pipe.send(for_another_round)
        return self.pipe.recv()


def race(entrants: Sequence[Entrant], rounds: int, together: bool = False, patience: float | None = None) -> Race:
    """A workload's last entrant that runs is the reference for its values.

    With `together` all make their first calls at once, which saves time but spoils that figure.
    Timed calls never overlap.
    """
    with tempfile.TemporaryDirectory() as caches:
        runners = []
        for entrant in entrants:
            runners.append(_Runner(entrant, caches))
            if not together:
                runners[-1].await_first_call(patience)
        for runner in runners if together else ():
            runner.await_first_call(patience)
        running = [runner for runner in runners if "failed" not in runner.row]
        for _ in range(rounds):
            for runner in running:
                time.sleep(0.15)  # the previous contestant's threads stop spinning
                runner.times.append(runner.ask(True))
        figures = {runner: runner.ask(False) for runner in running}
        values = {runner: runner.pipe.recv() for runner in running}
        references = {runner.entrant.workload: values[runner] for runner in running}
        for runner in running:
            pairs = zip(values[runner], references[runner.entrant.workload])
            error = float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))
            runner.row |= {"step_ms": 1e3 * min(runner.times, default=float("nan")), **figures[runner], "error": error}
            if not error <= runner.tolerance:
                runner.row["failed"] = f"differs from the reference by {error:.1e}"
    results: Race = {}
    for runner in runners:
        results.setdefault(runner.entrant.workload, {})[runner.entrant.contestant] = runner.row
    return results


def exit_if_we_failed(results: Race) -> None:
    if any("failed" in row for rows in results.values() for x, row in rows.items() if x.startswith("sj-")):
        sys.exit("stagejit failed on a workload")

"""Computes a cheap value again in each fusion group that reads it, so that it needn't be stored.

Higher derivatives reuse many values such as `1 - s` and `s * (1 - s)`, and read `s` itself as well. Storing them all
takes longer than the arithmetic does, and pushes other data out of the cache. No instruction is reassociated or
contracted, so a value has the same bits each time.
"""

from collections import defaultdict

from stagejit.fuse.groups import MOST_STREAMS, Group
from stagejit.fuse.jobs import Job, Jobs
from stagejit.fuse.loop_ir import Buffer
from stagejit.ir.graph import Value
from stagejit.ir.primitive import Family

_MOST_REPEATED_COST = 4  # instructions, for one value
_MOST_EXTRA_LOADS = 1  # over all the groups that read a value, since a store costs about two loads


class _Rematerialiser:
    def __init__(self, jobs: Jobs, groups: list[Group]) -> None:
        self._jobs = jobs
        self._in_registers: dict[Value, Job] = {}  # the values that are not in memory, among those visited so far
        self._readers: dict[Value, dict[Group, None]] = defaultdict(dict)
        self._last_read: dict[Buffer, Group] = {}
        self._pinned: set[Buffer] = set()  # these are read in some way that a register can't serve
        self.repeated: dict[Group, dict[Job, None]] = defaultdict(dict)
        registers = {job.register for job in jobs.jobs}
        for group in groups:
            for job in group.jobs:
                for index, operand in enumerate(job.operands):
                    self._last_read[buffer := jobs.view(operand).buffer] = group
                    if index < len(job.streamed) and operand in registers and operand.shape == job.shape:
                        self._readers[operand][group] = None
                    else:
                        self._pinned.add(buffer)

    def visit(self, group: Group, job: Job) -> None:
        if job.register is None or (job in group.stored and not self._repeats_in_readers(group, job, job.register)):
            return
        group.stored.discard(job)
        self._in_registers[job.register] = job

    def _recipe(self, job: Job) -> tuple[list[Job], set[Value]] | None:
        """The jobs that compute this one's result from memory, in order, and the full-sized values that they load."""
        steps, loads, cost = [job], set[Value](), 0
        for step in steps:
            assert step.node is not None
            cost += step.node.primitive.cost
            if step.family is not Family.ELEMENTWISE or cost > _MOST_REPEATED_COST:
                return None
            for operand in dict.fromkeys(step.operands):
                if operand in self._in_registers:
                    steps.append(self._in_registers[operand])
                elif operand.shape == job.shape:
                    loads.add(operand)
        return steps[::-1], loads

    def _repeats_in_readers(self, group: Group, job: Job, value: Value) -> bool:
        readers, target = [x for x in self._readers[value] if x is not group], job.target.buffer
        # Where its own group doesn't use the value, that group could be left with nothing to do.
        if not readers or group not in self._readers[value] or not target.is_scratch or target in self._pinned:
            return False
        if (recipe := self._recipe(job)) is None:
            return False
        steps, loads = recipe
        last = max(readers, key=lambda reader: reader.position)
        sources = {self._jobs.view(x).buffer for x in loads}
        kept_longer = [x for x in sources if self._last_read[x].position < last.position]
        extra_loads = [len(loads - reader.loaded) - 1 for reader in readers]
        if (
            sum(x.size for x in kept_longer if x.is_scratch) not in (0, target.size)
            or sum(extra_loads) > _MOST_EXTRA_LOADS
            or any(extra > 0 and len(x.loaded) >= MOST_STREAMS for x, extra in zip(readers, extra_loads))
        ):
            return False
        self._last_read.update(dict.fromkeys(kept_longer, last))
        for reader in readers:
            self.repeated[reader].update(dict.fromkeys(steps))
            reader.loaded = (reader.loaded - {value}) | loads
        return True


def rematerialise(jobs: Jobs, groups: list[Group]) -> None:
    """Changes the groups, which must be in the order in which they run."""
    rematerialiser = _Rematerialiser(jobs, groups)
    for group in groups:
        for job in group.jobs:
            rematerialiser.visit(group, job)
    for group, repeated in rematerialiser.repeated.items():
        group.jobs[:0] = repeated

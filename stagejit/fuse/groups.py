"""Gathers jobs over the same iteration space into fusion groups.

One sweep from the last job to the first moves each job as late as it can go: into the loop of its first
user, or else beside a job that reads the same data. So it takes linear time and can make no cycle.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from stagejit.fuse.jobs import Job, Jobs
from stagejit.fuse.loop_ir import Buffer
from stagejit.ir.graph import Constant, Graph, Node, Value
from stagejit.ir.primitive import Family

# Larger kernels spill registers, outrun the prefetchers, and take LLVM more than linear time.
_MOST_COST = 256
MOST_STREAMS = 24
_MOST_SCALARS = 64  # these cost no stream, but each is one more argument of the kernel

# Groups run in the order of their positions. A group whose last job has the index i usually stands at (i, i). One that
# is put off until just before the group at (j, j) stands at (j, i).
Position = tuple[int, int]


@dataclass(eq=False)
class Group:
    position: Position
    jobs: list[Job] = field(default_factory=list)
    stored: set[Job] = field(default_factory=set)  # the jobs whose result is needed in memory
    reduced: tuple[int, ...] = ()
    loaded: set[Value] = field(default_factory=set)
    scalars: set[Value] = field(default_factory=set)  # the loaded values that have no axes
    cost: int = 0

    def accepts(self, job: Job) -> bool:
        return (
            job.shape == self.jobs[0].shape
            and (not job.reduced or self.reduced in ((), job.reduced))
            and self.cost + _cost(job) <= _MOST_COST
            and len(self.loaded) + len(self.stored) < MOST_STREAMS
            and len(self.scalars) < _MOST_SCALARS
        )

    def add(self, job: Job, stored: bool) -> None:
        self.jobs.append(job)
        self.reduced = self.reduced or job.reduced
        self.cost += _cost(job)
        self.loaded.difference_update([job.register])
        self.loaded.update(x for x in job.operands if x.shape)
        self.scalars.difference_update([job.register])
        self.scalars.update(x for x in job.operands if not x.shape and not isinstance(x, Constant))
        if stored:
            self.stored.add(job)


def _cost(job: Job) -> int:
    return job.node.primitive.cost if job.node else 1


def _sums_rows(job: Job) -> bool:
    return bool(job.reduced) and len(job.shape) - 1 not in job.reduced


def _fuses(job: Job) -> bool:
    return job.family not in (Family.CONTRACTION, Family.LIBRARY, Family.CALL, Family.CONTROL)


def group_jobs(jobs: Jobs, fuse: bool = True) -> list[Group]:
    """The groups in an order in which they can run, each with its jobs in order."""
    groups: list[Group] = []
    # For each buffer, the first group that needs it in memory, and those that a register would do for.
    deadlines: dict[Buffer, Position] = {}
    from_register: dict[Buffer, list[Group]] = defaultdict(list)
    beside: dict[Any, Group] = {}
    registers = {job.register: job for job in jobs.jobs}
    end = (len(jobs.jobs), len(jobs.jobs))
    for position, job in reversed(list(enumerate(jobs.jobs))):
        target = job.target.buffer
        deadline = deadlines.get(target, end)
        first_user = min(from_register[target], key=lambda user: user.position, default=None)
        # A reduction's operand is often made for it alone, so look at what that is made from.
        sources = registers[job.operands[0]].operands if job.reduced and job.operands[0] in registers else ()
        related = [(job.shape, key) for key in (target, *(x for x in job.operands + sources if x.shape == job.shape))]
        choices = [first_user, *(beside.get(key) for key in related)] if fuse and _fuses(job) else []
        latest = min((deadline[0], deadline[1] - 1), first_user.position if first_user else deadline)
        group = next((x for x in choices if x and x.position <= latest and x.accepts(job)), None)
        if group is None:
            # Work on scalars is put off, so that dividing a loss by its count doesn't end the loop that sums it.
            group = Group((latest[0] if fuse and _fuses(job) and not job.shape else position, position))
            groups.append(group)
        in_register_only = job.register is not None and target.is_scratch and target not in deadlines
        group.add(job, stored=not in_register_only or any(user is not group for user in from_register[target]))
        if _fuses(job):
            beside.update(dict.fromkeys(related, group))
        in_memory = [target] if job.follows else []
        for index, operand in enumerate(job.operands):
            direct = index < len(job.streamed) and operand in registers and operand.shape == job.shape
            # Fusing a sum over rows makes the whole loop walk down columns, which only pays if it saves a store.
            if direct and not (_sums_rows(job) and jobs.view(operand).buffer in deadlines):
                from_register[jobs.view(operand).buffer].append(group)
            else:
                in_memory.append(jobs.view(operand).buffer)
        deadlines.update({buffer: min(group.position, deadlines.get(buffer, group.position)) for buffer in in_memory})
    for group in groups:
        group.jobs.reverse()
    return sorted(groups, key=lambda group: group.position)


def fusion_groups(graph: Graph) -> list[list[Node]]:
    """A lowered graph's nodes as they run, for listings. A movement stands where it is first needed."""
    groups = [[job.node for job in group.jobs if job.node] for group in group_jobs(Jobs(graph))]
    grouped = {node.output for nodes in groups for node in nodes}  # nodes are known by their first result
    waiting = {node.output: node for node in graph.nodes if node.output not in grouped}
    order = {node.output: position for position, node in enumerate(graph.nodes)}
    listed: list[list[Node]] = []
    for nodes in filter(None, groups):
        before = [waiting.pop(x) for node in nodes for x in node.operands if x in waiting]
        for node in before:
            before += [waiting.pop(x) for x in node.operands if x in waiting]
        listed += [*([node] for node in sorted(before, key=lambda node: order[node.output])), nodes]
    return [*listed, *([node] for node in waiting.values())]

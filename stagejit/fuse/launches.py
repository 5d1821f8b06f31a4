"""Turns each fusion group into a launch of the loop IR."""

import math

import numpy as np

from stagejit.fuse.groups import Group, group_jobs
from stagejit.fuse.jobs import Job, Jobs
from stagejit.fuse.loop_ir import Access, Body, Indirection, Launch, Loop, Product, Repeat, Routine, Store, View
from stagejit.fuse.rematerialisation import rematerialise
from stagejit.ir.graph import Constant, Graph, Value
from stagejit.ir.layout import Layout
from stagejit.ir.primitive import Family
from stagejit.ir.scalar import BodyBuilder, Instruction, Scalar
from stagejit.ops.library import CORE_AXES
from stagejit.stages.loops.form import Scan, once_per_body


def launches(graph: Graph, fuse: bool) -> list[Launch]:
    """The work of a lowered graph in which nothing runs in Python, in order."""
    return _launches(Jobs(graph), fuse)


def _launches(jobs: Jobs, fuse: bool) -> list[Launch]:
    groups = group_jobs(jobs, fuse)
    if fuse:
        rematerialise(jobs, groups)
    return [_launch(jobs, group, fuse) for group in groups]


@once_per_body
def _body(scan: Scan, layouts: tuple[Layout, ...], fuse: bool) -> Body:
    jobs = Jobs(scan.body, layouts, range(scan.carries, scan.carries + scan.sums))
    return Body(tuple(_launches(jobs, fuse)), tuple(jobs.arguments))


def _repeat(jobs: Jobs, job: Job, fuse: bool) -> Repeat:
    assert job.node is not None
    scan = Scan(**job.node.attrs)
    inputs, outputs = len(scan.body.inputs), job.node.outputs
    carries, sliced, fixed = scan.split_operands([jobs.view(x).layout for x in job.operands])
    layouts = [Layout.dense(x.shape) for x in carries]
    layouts += [*(Layout(x.shape[1:], x.strides[1:]) for x in sliced), *(x._replace(offset=0) for x in fixed)]
    steps = [0] * len(carries) + [x.strides[0] for x in sliced] + [0] * (len(fixed) + scan.carries + scan.sums)
    steps += [x.type.size for x in scan.split_results(scan.body.outputs)[2]]
    views = map(jobs.view, (*job.operands[:inputs], *outputs, *job.node.operands[inputs:]))
    operands = tuple(Access(x.buffer, (), x.layout.offset) for x in views)
    stores = tuple(Store(inputs + position, 0) for position in range(len(outputs)))
    return Repeat((), operands, stores, (), _body(scan, tuple(layouts), fuse), tuple(steps), scan)


def _launch(jobs: Jobs, group: Group, fuse: bool) -> Launch:
    job = group.jobs[0]
    if job.family is Family.CONTROL:
        return _repeat(jobs, job, fuse)
    if job.family is Family.CONTRACTION:
        return _product(jobs, job)
    return _routine(jobs, job) if job.family is Family.LIBRARY else _LoopBuilder(jobs, group).loop


def _routine(jobs: Jobs, job: Job) -> Routine:
    assert job.node is not None
    name, views = job.node.primitive.body, [*map(jobs.view, job.node.outputs), *map(jobs.view, job.operands)]
    batch = job.operands[0].shape[: -CORE_AXES[name]]
    cores = tuple(view.layout.shape[len(batch) :] for view in views)
    operands = tuple(Access(x.buffer, (math.prod(core),), x.layout.offset) for x, core in zip(views, cores))
    stores = tuple(Store(position, 0) for position in range(len(job.node.outputs)))
    return Routine((math.prod(batch),), operands, stores, (), name, cores, job.node.attrs)


def _product(jobs: Jobs, job: Job) -> Product:
    def access(view: View, absent: int) -> Access:
        strides = [0] * (3 - len(view.layout.shape)) + list(view.layout.strides)
        strides.insert(absent, 0)
        return Access(view.buffer, tuple(strides), view.layout.offset)

    out, left, right = job.target, *map(jobs.view, job.operands)
    if out.layout.strides[-1] != 1:  # the result's rows must be dense, so compute the transposed product
        out, left, right = out.flipped(), right.flipped(), left.flipped()
    shape = (1, *out.layout.shape, left.layout.shape[-1])[-4:]
    operands = access(out, 3), access(left, 2), access(right.flipped(), 1)
    return Product(shape, operands, (Store(0, 0, "add", job.follows),), reduced=(3,))


class _LoopBuilder:
    def __init__(self, jobs: Jobs, group: Group) -> None:
        self._jobs, self._shape = jobs, group.jobs[0].shape
        self._body = BodyBuilder()
        self._operands: dict[Access, int] = {}
        self._parameters: list[np.ndarray] = []
        self._scalars: dict[Value, Scalar] = {}
        stores = []
        for job in group.jobs:
            value = self._compute(job)
            if job in group.stored:
                stores.append(self._store(job, value))
        body, parameters = tuple(self._body.positions), tuple(self._parameters)
        self.loop = Loop(self._shape, tuple(self._operands), tuple(stores), group.reduced, body, parameters, group.cost)

    def _operand(self, access: Access) -> int:
        return self._operands.setdefault(access, len(self._operands))

    def _direct(self, view: View) -> int:
        layout = view.layout.broadcast(self._shape)
        return self._operand(Access(view.buffer, layout.strides, layout.offset))

    def _indirect(self, table: View, index: Value) -> int:
        indices = self._jobs.view(index)
        row_stride, *strides = table.layout.strides
        position = self._operand(
            Access(indices.buffer, indices.layout.strides + (0,) * len(strides), indices.layout.offset)
        )
        indirect = Indirection(position, table.layout.shape[0], row_stride)
        return self._operand(
            Access(table.buffer, (0,) * len(index.shape) + tuple(strides), table.layout.offset, indirect)
        )

    def _load(self, operand: int, dtype: np.dtype) -> Scalar:
        return self._body.add(Instruction("load", dtype, immediate=operand))

    def _scalar(self, value: Value) -> Scalar:
        if value not in self._scalars:
            if isinstance(value, Constant) and not value.shape:
                self._scalars[value] = self._body.add(Instruction("parameter", value.dtype, (), len(self._parameters)))
                self._parameters.append(value.array)
            else:
                self._scalars[value] = self._load(self._direct(self._jobs.view(value)), value.dtype)
        return self._scalars[value]

    def _compute(self, job: Job) -> Scalar:
        node = job.node
        if node is None or job.register is None:
            return self._scalar(job.operands[0])
        if node.family is Family.GATHER:
            table, index = node.operands
            result = self._load(self._indirect(self._jobs.view(table), index), table.dtype)
        else:
            result = node.primitive.body(self._body, *map(self._scalar, node.operands), **node.attrs)
        self._scalars[node.output] = result
        return result

    def _store(self, job: Job, value: Scalar) -> Store:
        if job.node is None and job.accumulates:
            return Store(self._direct(job.target), value.position, "add", accumulates=True, is_pointwise=True)
        if job.node is None or job.register is not None:
            return Store(self._direct(job.target), value.position)
        combine = job.node.primitive.body
        if job.family is Family.SCATTER:
            return Store(self._indirect(job.target, job.operands[1]), value.position, combine, accumulates=True)
        kept = iter(job.target.layout.strides)
        strides = tuple(0 if axis in job.reduced else next(kept) for axis in range(len(self._shape)))
        return Store(self._operand(Access(job.target.buffer, strides)), value.position, combine, job.accumulates)

"""The thread pool's native code.

The parts of a task are claimed from a counter, by the workers and by the caller alike. So a worker that
is slow to wake delays nothing, and results don't depend on who ran which part. A worker spins briefly
after its last part, and then sleeps on a lock of CPython's, which needs no GIL.
Beside a library that has an OpenMP team, that team's threads take the workers' place.
"""

from stagejit.backends.cpu.assembly import I32, I64, PTR, Function, Reg, Variable
from stagejit.backends.cpu.target import host

# Indices of the words in the pool's table. Each word that threads contend for has a cache line to itself.
ACQUIRE, RELEASE, WORKERS, OWNED = 0, 1, 2, 8
TEAM_MEMBER, TEAM_NUMBER, TEAM_SIZE, RUN_IN_TEAM = 3, 4, 5, 6
UNCLAIMED, RUN_PART, TASK, ARRAYS = 16, 17, 18, 19
UNFINISHED, STATUS = 24, 25
SEATS, SEAT_WORDS = 32, 8
ASLEEP, LOCK, POOL = 0, 1, 2  # indices of the words in a worker's own record, its "seat"

_SPINS_BEFORE_SLEEP = 10_000  # a few hundred microseconds
_SPINS_BEFORE_YIELD = 2_000
_FULL_SYSTEM = 15  # the only scope that ARM defines for an instruction barrier


def _read(table: Reg, index: int) -> Reg:
    return table.fn.emit(I64, f"load atomic i64, {table.offset(index, 8)} seq_cst, align 8")


def _modify(table: Reg, index: int, operation: str, operand: int | Reg) -> Reg:
    """Emits an atomic read-modify-write of a word, and gives the word's old value."""
    fn = table.fn
    return fn.emit(I64, f"atomicrmw {operation} {table.offset(index, 8)}, {fn.integer(operand)} seq_cst, align 8")


def _pause(fn: Function) -> None:
    if host().is_x86:
        fn.call("llvm.x86.sse2.pause", None)
    elif host().is_arm:  # most ARM cores ignore `yield`, but a barrier takes about as long as x86's pause
        fn.call("llvm.aarch64.isb", None, fn.const(I32, _FULL_SYSTEM))


def _run_unclaimed(pool: Reg) -> None:
    """Claims and runs parts until none is left.

    The task is read only after a part is claimed, since its owner can't start another task until that part is done.
    """
    fn = pool.fn
    with fn.repeat() as again:
        part = _modify(pool, UNCLAIMED, "sub", 1)
        with fn.when(part > 0):
            status = fn.call(pool.word(RUN_PART, PTR), I64, pool.word(TASK, PTR), pool.word(ARRAYS, PTR), part)
            _modify(pool, STATUS, "or", status)
            _modify(pool, UNFINISHED, "sub", 1)
        again.set(part > 1)


def team_member_function() -> Function:
    """Generates what an OpenMP thread runs. Thread `i` always takes the same parts, so their data stay in its cache."""
    fn = Function(PTR)
    (job,) = fn.parameters
    pool = job.word(0, PTR)
    number, size = (fn.emit(I64, f"sext {fn.call(pool.word(at, PTR), I32)} to i64") for at in (TEAM_NUMBER, TEAM_SIZE))
    with fn.loop(0, (job.word(4) - number + size - 1) / size) as turn:
        part = number + turn * size
        _modify(job, 5, "or", fn.call(job.word(1, PTR), I64, job.word(2, PTR), job.word(3, PTR), part))
    return fn.finish()


def _run_in_team(pool: Reg, *task: Reg) -> Reg:
    fn = pool.fn
    job = fn.allocate("[6 x i64]")
    for index, value in enumerate((pool, *task, fn.integer(0))):
        job.offset(index, 8).store(value)
    # The thread count is left as it is, since another count would make the OpenMP runtime end or start threads.
    fn.call(pool.word(RUN_IN_TEAM, PTR), None, pool.word(TEAM_MEMBER, PTR), job, fn.const(I32, 0), fn.const(I32, 0))
    return job.word(5)


def caller_function() -> Function:
    fn = Function(PTR, PTR, PTR, PTR, I64)
    status, has_team = Variable(fn.integer(0)), fn.parameters[0].word(RUN_IN_TEAM).ne(0)
    with fn.when(has_team):
        status.set(_run_in_team(*fn.parameters))
    with fn.when(~has_team):
        status.set(_run_in_pool(*fn.parameters))
    return fn.finish(status.get())


def _run_in_pool(pool: Reg, run_part: Reg, task: Reg, arrays: Reg, parts: Reg) -> Reg:
    fn = pool.fn
    status = Variable(fn.integer(0))
    owns = _modify(pool, OWNED, "xchg", 1).eq(0)
    with fn.when(owns):
        for index, value in ((RUN_PART, run_part), (TASK, task), (ARRAYS, arrays), (UNFINISHED, parts - 1)):
            pool.offset(index, 8).store(value)
        _modify(pool, UNCLAIMED, "xchg", parts - 1)
        with fn.loop(0, pool.word(WORKERS).min(parts - 1)) as worker:
            seat = pool.offset(SEATS + SEAT_WORDS * worker, 8)
            with fn.when(_read(seat, ASLEEP).ne(0)), fn.when(_modify(seat, ASLEEP, "xchg", 0).ne(0)):
                fn.call(pool.word(RELEASE, PTR), None, seat.word(LOCK, PTR))
    # While another thread has the pool, this one runs every part itself.
    with fn.loop(0, owns.select(1, parts)) as part:
        status.set(status.get() | fn.call(run_part, I64, task, arrays, part))
    with fn.when(owns):
        _run_unclaimed(pool)
        spins = Variable(fn.integer(0))
        with fn.repeat() as again:
            spins.set(spins.get() + 1)
            _pause(fn)
            with fn.when(spins.get() > _SPINS_BEFORE_YIELD):
                fn.call("SwitchToThread" if host().is_windows else "sched_yield", I32)
            again.set(_read(pool, UNFINISHED) > 0)
        status.set(status.get() | _modify(pool, STATUS, "xchg", 0))
        _modify(pool, OWNED, "xchg", 0)
    return status.get()


def worker_function() -> Function:
    fn = Function(PTR)
    (seat,) = fn.parameters
    pool = seat.word(POOL, PTR)
    spins = Variable(fn.integer(0))
    with fn.repeat():
        spins.set(spins.get() + 1)
        _pause(fn)
        with fn.when(_read(pool, UNCLAIMED) > 0):
            _run_unclaimed(pool)
            spins.set(fn.integer(0))
        with fn.when(spins.get() > _SPINS_BEFORE_SLEEP):
            # A caller that doesn't see this flag has already published its parts, so the check below finds them.
            _modify(seat, ASLEEP, "xchg", 1)
            sleeps = Variable(_read(pool, UNCLAIMED) <= 0)
            with fn.when(~sleeps.get()):
                # If a caller has already cleared the flag, it will release the lock, so the worker must consume that
                # wake-up.
                sleeps.set(_modify(seat, ASLEEP, "xchg", 0).eq(0))
            with fn.when(sleeps.get()):
                fn.call(pool.word(ACQUIRE, PTR), I32, seat.word(LOCK, PTR), fn.const(I32, 1))
            spins.set(fn.integer(0))
    return fn.finish()

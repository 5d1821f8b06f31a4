"""How many cores this process should keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def available_cores(root: Path = Path("/")) -> int:
    """The least of the affinity mask, the container's CPU quota and `OMP_NUM_THREADS`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [cores, *_quotas(root)]
    with suppress(ValueError):  # as in OpenMP, it may list a count for each level of nesting
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0]))
    return min(limit for limit in limits if limit > 0)


def _quotas(root: Path) -> Iterator[int]:
    """The quotas, rounded up to whole cores, of the process's control groups and of those that enclose them.

    A container may see its own group at the top of the mount, and not under the path that is listed.
    """
    try:
        groups = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return
    for line in groups:
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:  # version 2
            mounts, files = [""], ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mounts, files = [controllers, "cpu"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / each for mount in mounts for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # without a limit, the quota is "max" or -1
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)

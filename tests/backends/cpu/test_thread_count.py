"""The default number of threads, under an affinity mask, a CPU quota and `OMP_NUM_THREADS`."""

import os

import pytest
from cpu_workload import output_of, start

from stagejit.backends.cpu.cores import available_cores

V1 = "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n"


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def cores(tmp_path, monkeypatch):
    """The count on a machine whose mask has 64 cores, given the process's groups and the files of their mount."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def count(groups, files):
        for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{x}": files[x] for x in files}}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return available_cores(tmp_path)

    return count


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "1000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "10000000 100000\n"}, 64),
        ("0::/pod/job\n", {"pod/cpu.max": "300000 100000\n", "pod/job/cpu.max": "800000 100000\n"}, 3),
        ("0::/pod/job\n", {"pod/cpu.max": "max 100000\n", "pod/job/cpu.max": "250000 50000\n"}, 5),
        ("0::/pod/job\n", {"pod/other/cpu.max": "100000 100000\n"}, 64),
        (V1, version_1("cpu,cpuacct/docker/abc", 600000), 6),
        (V1, version_1("cpu", 700000), 7),
        (V1, version_1("cpu,cpuacct", -1), 64),
        ("nonsense\n", {"cpu.max": "1 0"}, 64),
        ("0::/\n", {"cpu.max": ""}, 64),
    ],
)
def test_the_tightest_quota_of_the_enclosing_groups_applies(cores, groups, files, expected):
    assert cores(groups, files) == expected


@pytest.mark.parametrize(
    ("text", "expected"), [("3", 3), (" 5 ", 5), ("4,2", 4), ("100", 8), ("", 8), ("0", 8), ("-2", 8), ("many", 8)]
)
def test_omp_num_threads_can_only_lower_the_count(cores, monkeypatch, text, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert cores("0::/\n", {"cpu.max": "800000 100000"}) == expected


@pytest.mark.usefixtures("cores")
def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert available_cores(tmp_path) == 64


def test_set_num_threads_overrides_the_environment():
    code = "print(sj.get_num_threads()); sj.set_num_threads(3); print(sj.get_num_threads())"
    assert output_of(start(code, OMP_NUM_THREADS=1)).split() == ["1", "3"]

"""The disk cache saves compilations, and no fault in it costs more than a recompile."""

import hashlib
import os
import shutil
import stat

import pytest
from cpu_workload import output_of, start

from stagejit.backends.cpu import disk_cache

on_posix = pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs POSIX permissions")


def train(folder):
    code = "sj.set_num_threads(2); check(sj.compile(step), arrays()); print(sj.counters().kernels_compiled)"
    return start(code, STAGEJIT_CACHE_DIR=folder)


def compilations(folder):
    return int(output_of(train(folder)))


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def pointers(folder):
    """The entries of single kernels, which name the batch that has their code."""
    return [path for path in entries(folder) if path.stat().st_size < 200]


def key(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first") / "cache"
    umask = os.umask(0)  # the cache must be private whatever the user's default is
    try:
        count = compilations(folder)
    finally:
        os.umask(umask)
    assert count > 4
    return folder, count


@pytest.fixture
def warm(first_run, tmp_path):
    return shutil.copytree(first_run[0], tmp_path / "cache")


@pytest.fixture
def empty(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEJIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_new_process_with_a_warm_cache_compiles_nothing(warm):
    assert compilations(warm) == 0


@on_posix
def test_only_the_user_can_reach_the_cache(first_run):
    folder, _ = first_run
    assert {stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")]} == {0o700, 0o600}


def test_each_damaged_entry_is_recompiled_and_repaired(warm):
    emptied, cut, flipped, swapped, intact, *_ = pointers(warm)
    emptied.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:-40])
    code = bytearray(flipped.read_bytes())
    code[len(code) // 2] ^= 1
    flipped.write_bytes(code)
    swapped.write_bytes(intact.read_bytes())
    assert [compilations(warm), compilations(warm)] == [4, 0]


def test_damaged_code_is_recompiled_and_repaired(warm, first_run):
    for path in set(entries(warm)) - set(pointers(warm)):
        code = bytearray(path.read_bytes())
        code[len(code) // 2] ^= 1
        path.write_bytes(code)
    assert [compilations(warm), compilations(warm)] == [first_run[1], 0]


@on_posix
def test_an_entry_that_others_could_have_written_is_recompiled(warm):
    pointers(warm)[0].chmod(0o666)
    assert compilations(warm) == 1


@on_posix
def test_a_folder_that_others_can_write_to_is_neither_read_nor_written(warm, first_run):
    removed, *kept = entries(warm)
    removed.unlink()
    removed.parent.chmod(0o777)
    assert compilations(warm) == first_run[1]
    assert entries(warm) == kept


def test_a_folder_that_cannot_be_made_costs_a_recompile(tmp_path, first_run):
    (tmp_path / "file").touch()
    assert compilations(tmp_path / "file" / "cache") == first_run[1]


@on_posix
@pytest.mark.skipif(hasattr(os, "getuid") and os.getuid() == 0, reason="root can write anywhere")
def test_a_read_only_folder_is_still_read(warm):
    removed = pointers(warm)[0]
    removed.unlink()
    removed.parent.chmod(0o500)
    assert compilations(warm) == 1
    assert not removed.exists()


def test_an_entry_that_cannot_be_replaced_leaves_nothing_behind(empty):
    disk_cache.write(key(0), b"code")
    (path,) = entries(empty)
    path.unlink()
    path.mkdir()
    disk_cache.write(key(0), b"code")
    assert disk_cache.read(key(0)) is None
    assert entries(empty) == []


def test_concurrent_processes_leave_a_whole_cache(tmp_path, first_run):
    processes = [train(tmp_path / "cache") for _ in range(3)]
    assert sum(int(output_of(process)) for process in processes) >= first_run[1]
    assert len(pointers(tmp_path / "cache")) == first_run[1]
    assert compilations(tmp_path / "cache") == 0


def test_the_cache_is_bounded_and_keeps_what_is_in_use(empty, monkeypatch):
    limit, code = 8 << 20, bytes(4000)
    monkeypatch.setattr(disk_cache, "LIMIT_BYTES", limit)
    disk_cache.write(key("in use"), code)
    foreign = entries(empty)[0].with_name("notes.txt")
    foreign.touch()
    for number in range(3000):
        disk_cache.write(key(number), code)
        assert disk_cache.read(key("in use")) == code
    assert sum(path.stat().st_size for path in entries(empty)) <= limit
    assert disk_cache.read(key(0)) is None
    assert disk_cache.read(key(2999)) == code
    assert foreign.exists()


def test_the_default_folder_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("STAGEJIT_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    disk_cache.write(key(0), b"code")
    assert len(entries(tmp_path / "stagejit")) == 1

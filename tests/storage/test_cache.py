import errno
import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from helpers import wait_for

from domainbed_daerm.storage import cache
from domainbed_daerm.storage.cache import cached
from domainbed_daerm.storage.files import cache_folder

KEY = "ab" * 32
FORK = multiprocessing.get_context("fork")


def fetch(log, seconds=0.0):
    def compute():
        with log.open("a") as file:
            file.write("x")
        time.sleep(seconds)
        return {"w": torch.arange(300.0)}

    assert cached(KEY, "a label", compute)["w"].tolist() == list(range(300))
    return len(log.read_text())


def test_jobs_that_start_together_compute_once(tmp_path):
    jobs = [FORK.Process(target=fetch, args=(tmp_path / "log", 0.5)) for _ in range(4)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join(60)
    assert [job.exitcode for job in jobs] == [0] * 4 and (tmp_path / "log").read_text() == "x"


@pytest.mark.parametrize("number, computed", [(signal.SIGKILL, 2), (signal.SIGCONT, 1)])
def test_a_job_waits_for_a_live_writer_but_not_a_dead_one(tmp_path, number, computed):
    writer = FORK.Process(target=fetch, args=(tmp_path / "log", 1.5))
    writer.start()
    try:
        wait_for((tmp_path / "log").exists)
        time.sleep(0.2)
        os.kill(writer.pid, number)
        assert fetch(tmp_path / "log") == computed
    finally:
        writer.kill()
        writer.join()


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-1], lambda b: b"", lambda b: b[:-9] + b"\x01" + b[-8:], lambda b: b.replace(b"a label", b"b label")],
)
def test_a_damaged_entry_is_computed_again(tmp_path, damage):
    fetch(tmp_path / "log")
    (entry,) = cache_folder().glob("*.safetensors")
    entry.write_bytes(damage(entry.read_bytes()))
    assert fetch(tmp_path / "log") == 2 and fetch(tmp_path / "log") == 2


def test_an_unwritable_home_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DAERM_HOME", str(tmp_path / "file"))
    assert [fetch(tmp_path / "log") for _ in range(2)] == [1, 2]


def test_a_full_disk_leaves_no_entry(tmp_path, monkeypatch):
    def half(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", half)
    assert fetch(tmp_path / "log") == 1
    assert {path.suffix for path in cache_folder().iterdir()} <= {".lock"}


def test_list_and_clear(daerm, tmp_path):
    fetch(tmp_path / "log")
    (cache_folder() / "mine.txt").touch()
    assert "a label" in daerm("cache", "list")
    assert "Removed 1 entries" in daerm("cache", "clear")
    assert [path.name for path in cache_folder().iterdir()] == ["mine.txt"]


def test_a_remembered_digest_ends_when_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_NS", 0)
    file, reads = tmp_path / "a", []

    def digest():
        return cache.files_digest([str(file)], lambda path: reads.append(path) or Path(path).read_bytes(), "")

    file.write_text("one")
    first, stat = digest(), file.stat()
    assert digest() == first and len(reads) == 1
    time.sleep(0.02)
    file.write_text("two")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # the same size and date, as after `cp -p`
    assert digest() != first

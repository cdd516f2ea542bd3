"""Tasks without MPI share a run through its staging folder, in any order, and each page has one writer."""

import errno
import fcntl
import os
import shutil
import subprocess
import threading
import zipfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import megatron_ext
from megatron_ext import CheckpointError
from megatron_ext.containers import torch_write
from megatron_ext.core.plan import Plan
from megatron_ext.engine import launcher, ranges, staging, tasks
from megatron_ext.storage import labels
from support import corpus
from support.command import COMMAND, ENVIRONMENT, HALTING, run
from support.damage import flip_a_bit

DEGREES = {"tp": 4, "pp": 3, "dp": 2}
PAGE_BYTES = 4096


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """What one process writes, with ranges of the usual size."""
    folder = tmp_path_factory.mktemp("alone")
    megatron_ext.reshape(corpus.BLOOM.path, folder / "out", **DEGREES)
    return corpus.contents(folder)


@pytest.fixture
def task(expected, monkeypatch, tmp_path):
    """Runs one task of a job array, in this process."""
    monkeypatch.setattr(ranges, "PAGE_BYTES", PAGE_BYTES)
    monkeypatch.setattr(ranges, "RANGE_BYTES", 4 * PAGE_BYTES)
    monkeypatch.setattr(ranges, "BATCH_BYTES", 16 * PAGE_BYTES)
    own = threading.local()
    monkeypatch.setattr(launcher, "detect_launch", lambda *_: own.launch)

    def reshape(rank, count, job=1, source=corpus.BLOOM.path, starts_together=False, **options):
        own.launch = launcher.Launch("array", rank, count, name=f"array-{job}", starts_together=starts_together)
        return megatron_ext.reshape(source, tmp_path / "work/out", **{"fsync": False, **DEGREES, **options})

    return reshape


class Killed(BaseException):
    pass


def kill(*arguments):
    raise Killed


def step(rank, count):
    return {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": str(count), "SLURM_PROCID": str(rank)}


@pytest.mark.parametrize(
    "words",
    [
        ("reshape", corpus.BLOOM.path, "--tp", 4, "--pp", 3, "--dp", 2),
        ("reshape", corpus.STAGE_3.path, "--dp", 5, "--memory", "100kB"),
        ("export", corpus.BLOCKED.path, "--format", "hf"),
    ],
)
def test_each_page_is_written_once_and_whole(words, tmp_path):
    command = [*map(str, (*HALTING, *words[:2], tmp_path / "out", *words[2:])), "--workers=2"]
    environment = ENVIRONMENT | {"WRITE_LOG": str(tmp_path / "log"), "SLURM_PTY_PORT": "1"}
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    started = [subprocess.Popen(command, env=environment | step(rank, 3), **quiet) for rank in range(3)]
    output = "".join(process.communicate()[0] for process in started)
    assert [process.returncode for process in started] == [0, 0, 0] and output.count("Wrote") == 1, output

    writes = defaultdict(list)
    ranks = set()
    for line in (tmp_path / "log").read_text().splitlines():
        rank, start, nbytes, path = line.split(maxsplit=3)
        writes[path.partition("/data/")[2]].append((int(start), int(nbytes)))
        ranks.add(rank)
    assert len(ranks) > 1
    for name, content in corpus.contents(tmp_path / "out").items():
        position = 0
        for start, nbytes in sorted(writes[name]):
            assert start == position and start % PAGE_BYTES == 0
            position += nbytes
        assert position == len(content)
        if name.endswith(".pt"):
            assert zipfile.ZipFile(tmp_path / "out" / name).testzip() is None
    run(*COMMAND, *words[:2], tmp_path / "alone", *words[2:])
    assert corpus.contents(tmp_path / "out") == corpus.contents(tmp_path / "alone")


@pytest.mark.parametrize("lock", [True, False])
def test_tasks_that_never_meet(lock, task, expected, tmp_path):
    assert task(2, 3, lock=lock).pending and task(0, 3, lock=lock).pending and task(2, 3, lock=lock).pending
    assert not (tmp_path / "work/out").exists()
    assert not task(1, 3, lock=lock).pending
    assert corpus.contents(tmp_path / "work") == expected


@pytest.mark.parametrize("lock", [True, False])
def test_tasks_that_all_restart_and_overwrite_at_once(lock, task, expected, tmp_path):
    task(0, 1, job=1, dp=1)
    task(0, 2, job=2, dp=3, overwrite=True)
    with pytest.raises(CheckpointError, match="holds a stopped run"):
        task(0, 4, job=3, overwrite=True)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda rank: task(rank, 5, 4, restart=True, overwrite=True, lock=lock), range(4)))
    assert all(result.pending for result in results)
    assert task(4, 5, 4, restart=True, overwrite=True, lock=lock).by_this_task
    assert corpus.contents(tmp_path / "work") == expected


def test_of_tasks_that_end_together_one_publishes(task, expected, monkeypatch, tmp_path):
    barrier, is_last = threading.Barrier(3, timeout=120), tasks.Tasks.is_last
    monkeypatch.setattr(tasks.Tasks, "is_last", lambda self: (barrier.wait(), is_last(self))[1])
    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(lambda rank: task(rank, 3).by_this_task, range(3))) == 1
    assert corpus.contents(tmp_path / "work") == expected


def test_a_publisher_is_retried_and_a_task_comes_after_it(task, expected, monkeypatch, tmp_path):
    task(1, 2)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(staging.Staging, "publish", kill)
        task(0, 2)
    flip_a_bit(next(tmp_path.glob("work/.out.partial/data/*/*optim_states.pt")))
    assert task(0, 2).by_this_task
    if labels.label_of(tmp_path / "work/out"):
        assert not task(1, 2).pending
    with pytest.raises(CheckpointError, match="exists"):
        task(1, 2, job=2)
    assert corpus.contents(tmp_path / "work") == expected


def test_files_that_are_purged_between_tasks_are_written_again(task, expected, tmp_path):
    task(0, 3), task(2, 3)
    shutil.rmtree(tmp_path / "work/.out.partial/data")
    task(1, 3)
    assert corpus.contents(tmp_path / "work") == expected


def test_damage_in_any_share_fails_the_last_task_and_leaves_nothing(task, tmp_path):
    source, tag = corpus.BLOOM.copy(tmp_path / "source")
    flip_a_bit(next(tag.glob("*optim_states.pt")))
    try:
        task(0, 2, source=source)
    except CheckpointError as error:
        assert "wrong CRC" in str(error)
    with pytest.raises(CheckpointError, match="wrong CRC"):
        task(1, 2, source=source)
    assert os.listdir(tmp_path / "work") == []


def test_tasks_with_different_commands_are_refused(task):
    task(0, 2)
    with pytest.raises(CheckpointError, match="different commands"):
        task(1, 2, dp=1, restart=True)


def test_a_step_whose_other_tasks_never_come_fails(task, monkeypatch):
    monkeypatch.setattr(tasks, "_SECONDS_TO_COME", 0)
    with pytest.raises(CheckpointError, match=r"tasks, 1, 2 did not begin.*--alone"):
        task(0, 3, starts_together=True)


@pytest.mark.parametrize(
    ("variables", "told"),
    [({}, "sbatch --array"), ({"COUNT": 3, "MIN": 1, "MAX": 7, "STEP": 1, "ID": 1}, "evenly spaced")],
)
def test_an_array_that_cannot_be_shared_over_is_refused(variables, told, monkeypatch, tmp_path):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    with pytest.raises(CheckpointError, match=told):
        megatron_ext.reshape(corpus.STAGE_2.path, tmp_path / "out", array=True)


def test_a_file_system_without_locks_or_a_size(expected, monkeypatch, tmp_path):
    def flock(descriptor, kind):
        raise OSError(524, "Unknown error 524")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(os, "statvfs", lambda path: os.statvfs_result((4096, 4096, 0, 0, 0, 0, 0, 0, 0, 255)))
    with pytest.raises(CheckpointError, match="--no-lock"):
        megatron_ext.reshape(corpus.BLOOM.path, tmp_path / "out", **DEGREES)
    megatron_ext.reshape(corpus.BLOOM.path, tmp_path / "out", lock=False, **DEGREES)
    assert corpus.contents(tmp_path) == expected


def test_no_thread_can_be_started(expected, monkeypatch, tmp_path):
    def start(thread):
        raise RuntimeError(os.strerror(errno.EAGAIN))

    monkeypatch.setattr(threading.Thread, "start", start)
    megatron_ext.reshape(corpus.BLOOM.path, tmp_path / "out", workers=8, **DEGREES)
    assert corpus.contents(tmp_path) == expected


@pytest.mark.parametrize("limit", ["-n 32", "-v 500000"])
def test_low_limits(limit, tmp_path):
    megatron_ext.reshape(corpus.STAGE_3.path, tmp_path / "many", dp=40, fsync=False)
    limited = ("sh", "-c", f'ulimit {limit} && exec "$@"', "sh", *COMMAND)
    run(*limited, "reshape", tmp_path / "many", tmp_path / "out", "--dp", 39, "--workers", 8, "--no-fsync")
    assert megatron_ext.diff(corpus.STAGE_3.path, tmp_path / "out").differences == []


def test_the_ranks_files_share_the_memory_of_a_large_client_state(tmp_path):
    plan, noise = Plan(), np.random.default_rng(0).bytes(2 << 20)
    states = [{"before": "x" * rank, "noise": noise, "after": rank} for rank in range(4)]
    for rank, state in enumerate(states):
        torch_write.save(plan, f"{rank}.pt", state)
    kept = {id(owner := memoryview(piece).obj): len(owner) for file in plan.files.values() for piece in file.head}
    assert sum(kept.values()) < plan.nbytes / 2
    (tmp_path / "3.pt").write_bytes(b"".join(plan.files["3.pt"].head))
    assert torch.load(tmp_path / "3.pt", weights_only=False) == states[3]

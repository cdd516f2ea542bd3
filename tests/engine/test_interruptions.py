"""Kills, a full disk, dead ranks and second runs: nothing is lost, and nothing half-written looks finished."""

import os
import random
import shlex
import shutil
import subprocess
import sys

import pytest

from support import corpus
from support.command import ENVIRONMENT, HALTING, cli, run, tallies

JOBS = {
    "reshape": ("reshape", corpus.BLOOM, "--tp", 4, "--pp", 3, "--dp", 2),
    "universal": ("to-universal", corpus.LLAMA),
    "export": ("export", corpus.BLOCKED, "--format", "hf", "--max-shard-size", "50KB"),
    "convert": ("convert", corpus.STAGE_3, "--to", "dcp", "--dp", 2),
}


def words(name, folder, source=None):
    command, case, *flags = JOBS[name]
    return [*HALTING, command, source or case.path, folder / "out", *flags]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """For each job: what an undisturbed run leaves, its changes to the file system, and its bytes."""
    found = {}
    for name in JOBS:
        folder = tmp_path_factory.mktemp(name)
        done = run(*words(name, folder), "--workers", 1)
        found[name] = corpus.contents(folder), *tallies(done.stdout)[0]
    return found


def visible(folder):
    return {name: content for name, content in corpus.contents(folder).items() if not name.startswith(".")}


@pytest.mark.parametrize("seed", range(64))
def test_a_killed_run_continues_to_the_same_bytes(seed, whole, tmp_path):
    name, draw = list(JOBS)[seed % len(JOBS)], random.Random(seed)
    expected, changes, _ = whole[name]
    source, _ = JOBS[name][1].copy(tmp_path / "source")
    folder, how = tmp_path / "work", "SIGTERM" if seed % 5 == 0 else "SIGKILL"
    # A third of the kills fall among the last changes, which publish the result.
    at = changes - draw.randrange(min(30, changes)) if seed // len(JOBS) % 3 == 0 else draw.randrange(1, changes)
    halt = {"HALT_AT": at, "HALT_BY": how}
    done = run(*words(name, folder, source), "--workers", 1, env=halt, status=None)
    assert done.returncode == (-9 if how == "SIGKILL" else 143) and "Traceback" not in done.stderr
    shown = visible(folder)
    assert shown in ({}, expected, {key: value for key, value in expected.items() if key != "latest_universal"})
    done = run(*words(name, folder, source), "--workers", 1 + seed % 4, status=None)
    assert done.returncode == 0 or (shown == expected and "exists" in done.stderr)
    assert corpus.contents(folder) == expected
    assert corpus.contents(source) == corpus.contents(JOBS[name][1].path)


def stop_midway(folder, whole, source=None):
    halt = {"HALT_AT_BYTE": whole["reshape"][2] * 2 // 3, "HALT_BY": "SIGKILL"}
    run(*words("reshape", folder, source), env=halt, status=-9)


def test_finished_work_is_kept_unless_it_does_not_read_back(whole, tmp_path):
    expected, _, nbytes = whole["reshape"]
    stop_midway(tmp_path / "a", whole)
    assert tallies(run(*words("reshape", tmp_path / "a")).stdout)[0][1] < nbytes * 0.6
    stop_midway(tmp_path / "b", whole)
    for path in tmp_path.glob("b/.out.partial/data/*/*"):  # as after a power cut
        path.write_bytes(bytes(path.stat().st_size))
    run(*words("reshape", tmp_path / "b"))
    assert corpus.contents(tmp_path / "a") == corpus.contents(tmp_path / "b") == expected


def test_changed_options_or_a_changed_source_are_refused(whole, tmp_path):
    source, tag = corpus.BLOOM.copy(tmp_path / "source")
    stop_midway(tmp_path / "work", whole, source)
    command = words("reshape", tmp_path / "work", source)
    assert "the options, or the release of megatron-ext, changed" in run(*command, "--dp", 3, status=2).stderr
    os.utime(tag / "mp_rank_01_model_states.pt", (0, 0))
    assert "the source changed" in run(*command, status=2).stderr
    run(*command, "--restart")
    assert corpus.contents(tmp_path / "work") == whole["reshape"][0]


def test_a_second_run_is_kept_out(whole, tmp_path):
    halt = {"HALT_AT": str(whole["reshape"][1] // 2), "HALT_BY": "wait"}
    command = list(map(str, words("reshape", tmp_path)))
    with subprocess.Popen(command, env=ENVIRONMENT | halt, stdout=subprocess.PIPE, text=True) as first:
        try:
            assert first.stdout.readline() == "waiting\n"
            for flags in ((), ("--restart",)):
                assert "Another run is writing" in run(*command, *flags, status=2).stderr
        finally:
            first.kill()
    run(*command)
    assert corpus.contents(tmp_path) == whole["reshape"][0]


def test_a_disk_that_is_full_or_fills(whole, tmp_path):
    private = ("unshare", "--user", "--map-root-user", "--mount")
    if not shutil.which("unshare") or run(*private, "mount", "-t", "tmpfs", "none", tmp_path, status=None).returncode:
        pytest.skip("a small disk is mounted in a user namespace, which this machine does not allow")
    (disk := tmp_path / "disk").mkdir()
    command = shlex.join(map(str, words("reshape", disk)))
    steps = f"""
        mount -t tmpfs -o size=4m none disk
        head -c 3500000 /dev/zero > disk/filler
        {command} 2> full.log; echo "exit $?"; ls -A disk; rm disk/filler
        HALT_AT={whole["reshape"][1] // 2} HALT_BY=fill HALT_FILE=disk/filler {command} 2> fills.log
        echo "exit $?"; ls disk; rm disk/filler
        {command} > last.log && cp -r disk kept
    """
    lines = run(*private, "sh", "-c", steps, cwd=tmp_path).stdout.splitlines()
    assert [line for line in lines if not line.startswith("rank")] == ["exit 2", "filler", "exit 2", "filler"]
    assert "must be written" in (tmp_path / "full.log").read_text()
    assert "No space left" in (tmp_path / "fills.log").read_text()
    assert tallies((tmp_path / "last.log").read_text())[0][1] < whole["reshape"][2]
    assert corpus.contents(tmp_path / "kept") == whole["reshape"][0]


@pytest.mark.parametrize("name", JOBS)
def test_mpi_ranks_share_the_bytes_and_write_the_same_files(name, whole, tmp_path):
    expected, _, nbytes = whole[name]
    done = run("mpirun", "-n", 3, *words(name, tmp_path))
    shares = [share for _, share in tallies(done.stdout)]
    assert sum(shares) == nbytes and max(shares) <= nbytes / 3 + 65_536 + nbytes / 8
    assert sorted(shares)[1] <= nbytes / 3 + 65_536  # the rank that publishes also writes the late pages
    assert done.stdout.count("Wrote") == 1
    assert corpus.contents(tmp_path) == expected


@pytest.mark.parametrize(("rank", "at"), [(0, 50), (2, 20)])
def test_after_a_dead_rank_any_number_of_ranks_continues(rank, at, whole, tmp_path):
    halt = {"HALT_AT": at, "HALT_BY": "SIGKILL", "HALT_RANK": rank}
    assert run("mpirun", "-n", 3, *words("reshape", tmp_path), env=halt, status=None).returncode
    assert visible(tmp_path) == {}
    run("mpirun", "-n", 2 + rank, *words("reshape", tmp_path))
    assert corpus.contents(tmp_path) == whole["reshape"][0]


def test_a_refusal_ends_all_ranks(tmp_path):
    cli("reshape", corpus.BLOOM.path, tmp_path / "out")
    assert "--overwrite" in run("mpirun", "-n", 2, *words("reshape", tmp_path), status=2, timeout=120).stderr


def test_a_lone_command_in_an_allocation_stays_alone(whole, tmp_path):
    run(*words("reshape", tmp_path), env={"SLURM_JOB_ID": 1, "SLURM_NTASKS": 8, "SLURM_PROCID": 0}, timeout=120)
    assert corpus.contents(tmp_path) == whole["reshape"][0]


def test_thousands_of_files_stay_under_the_limit_on_open_files(tmp_path):
    limited = ("sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", sys.executable, "-m", "megatron_ext", "reshape")
    run(
        *limited, corpus.BLOOM.path, tmp_path / "many", "--tp", 4, "--pp", 3, "--dp", 101, "--workers", 16, "--no-fsync"
    )
    run(*limited, tmp_path / "many", tmp_path / "few", "--tp", 2, "--pp", 2, "--dp", 2, "--workers", 16)
    assert len(list(tmp_path.glob("many/*/*"))) > 1200
    cli("diff", corpus.BLOOM.path, tmp_path / "few")

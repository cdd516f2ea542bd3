"""The scripts in slurm/, under real sbatch on the two nodes that .ci/slurm starts."""

import os
import re
import shlex
import time

import pytest

import megatron_ext
from support import corpus
from support.command import ENVIRONMENT, HALTING, run, tallies

pytestmark = pytest.mark.skipif(not os.environ.get("TEST_SLURM"), reason="no test cluster: run under .ci/slurm")
SCRIPTS = corpus.REPOSITORY / "slurm"
DEGREES = ("--tp", 4, "--pp", 3, "--dp", 2)


@pytest.fixture
def submit(tmp_path):
    """Runs a command in tmp_path, with halting.py as megatron-ckpt. Gives the last job's number."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/megatron-ckpt").write_text(f'#!/bin/sh\nexec {shlex.join(HALTING)} "$@"\n')
    (tmp_path / "bin/megatron-ckpt").chmod(0o755)

    def start(*words, **env):
        done = run(*words, cwd=tmp_path, env={"PATH": f"{tmp_path}/bin:{ENVIRONMENT['PATH']}", **env})
        return re.findall(r"\d+", done.stdout)[-1]

    return start


def until(condition):
    deadline = time.monotonic() + 240
    while not (found := condition()):
        assert time.monotonic() < deadline, run("squeue", "--states=all").stdout
        time.sleep(0.3)
    return found


def state(job):
    return run("squeue", "--states=all", "--noheader", "--format=%T", "--jobs", job).stdout.strip()


def ending(job):
    return until(lambda: (now := state(job)) in ("COMPLETED", "FAILED", "CANCELLED") and now)


def log(folder):
    return "".join(path.read_text() for path in sorted(folder.glob("slurm-*.out")))


def check(folder):
    megatron_ext.reshape(corpus.BLOOM.path, folder / "alone", tp=4, pp=3, dp=2)
    assert corpus.contents(folder / "out") == corpus.contents(folder / "alone")
    assert list(folder.glob(".*")) == []


@pytest.mark.parametrize(("script", "nodes"), [("reshape", 1), ("reshape_multinode", 2)])
def test_a_reshape_job(script, nodes, submit, tmp_path):
    job = submit("sbatch", "--nodes", nodes, SCRIPTS / f"{script}.sbatch", corpus.BLOOM.path, "out", *DEGREES)
    assert ending(job) == "COMPLETED", log(tmp_path)
    assert [nbytes > 0 for _, nbytes in tallies(log(tmp_path))] == [True] * nodes
    check(tmp_path)


@pytest.mark.parametrize(("tp", "outcome"), [(4, "COMPLETED"), (3, "CANCELLED")])
def test_training_starts_only_after_a_good_reshape(tp, outcome, submit, tmp_path):
    (tmp_path / "train.sbatch").write_text("#!/bin/sh\ncp out/latest trained\n")
    job = submit(
        SCRIPTS / "reshape_then_train.sh",
        "train.sbatch",
        corpus.BLOOM.path,
        "out",
        "--tp",
        tp,
        RESHAPE_OPTIONS="--nodes=2",
    )
    assert ending(job) == outcome, log(tmp_path)
    assert (tmp_path / "trained").exists() == (tp == 4)


def test_a_job_requeues_itself_and_continues(submit, tmp_path):
    words = ("sbatch", "--nodes", 2, SCRIPTS / "reshape_requeue.sbatch", corpus.BLOOM.path, "out", *DEGREES)
    job = submit(*words, HALT_AT_BYTE=400_000, HALT_BY="wait", HALT_RANK=1, HALT_FOR=5)
    until(lambda: "waiting" in log(tmp_path) and "share of" in log(tmp_path))
    run("scancel", "--batch", "--signal=USR1", job)  # what SLURM sends before the time limit
    until(lambda: state(job) == "PENDING")
    assert not (tmp_path / "out").exists()
    time.sleep(3)  # a node refuses a job that starts in the same second in which it was ended
    run("scontrol", "update", f"JobId={job}", "StartTime=now")
    assert ending(job) == "COMPLETED", log(tmp_path)
    check(tmp_path)
    assert (
        sum(nbytes for _, nbytes in tallies(log(tmp_path))[-2:])
        < sum(map(len, corpus.contents(tmp_path / "out").values())) / 2
    )


def array_ending(job):
    """The states of all its tasks, once they have ended."""

    def ended():
        states = run("squeue", "--states=all", "--array", "--noheader", "--format=%T", "--jobs", job).stdout.split()
        return set(states) <= {"COMPLETED", "FAILED", "CANCELLED"} and sorted(states)

    return until(ended)


def test_an_array_loses_a_task_and_another_array_continues(submit, tmp_path):
    words = (SCRIPTS / "reshape_array.sbatch", corpus.BLOOM.path, "out", *DEGREES)
    halt = {"HALT_AT_BYTE": 150_000, "HALT_BY": "SIGKILL", "HALT_RANK": 1}
    job = submit("sbatch", "--array=0-2", "--cpus-per-task=1", *words, **halt)
    assert array_ending(job) == ["COMPLETED", "COMPLETED", "FAILED"], log(tmp_path)
    assert not (tmp_path / "out").exists()
    (tmp_path / "train.sbatch").write_text("#!/bin/sh\ncp out/latest trained\n")
    job = submit(SCRIPTS / "reshape_then_train.sh", "train.sbatch", *words[1:], RESHAPE_OPTIONS="--array=3-7:4%1")
    assert ending(job) == "COMPLETED", log(tmp_path)
    check(tmp_path)


def test_an_array_may_convert_a_checkpoint_in_each_task(submit, tmp_path):
    command = shlex.join(map(str, ("megatron-ckpt", "reshape", corpus.BLOOM.path, *DEGREES)))
    job = submit("sbatch", "--array=0-1", "--wrap", f"{command} out$SLURM_ARRAY_TASK_ID")
    assert array_ending(job) == ["COMPLETED"] * 2, log(tmp_path)
    assert corpus.contents(tmp_path / "out0") == corpus.contents(tmp_path / "out1") != {}


@pytest.mark.parametrize("mpi", ["none", "pmi2", "pmix"])
def test_a_step_loses_a_task_and_is_retried(mpi, submit, tmp_path):
    if run("srun", f"--mpi={mpi}", "true", status=None).returncode:
        pytest.skip(f"this SLURM has no {mpi}")
    command = shlex.join(map(str, ("megatron-ckpt", "reshape", corpus.BLOOM.path, "out", *DEGREES)))
    srun = f"srun --mpi={mpi} --kill-on-bad-exit"
    killed = f"HALT_AT_BYTE=150000 HALT_BY=SIGKILL HALT_RANK=1 {srun} -n 2 {command}"
    nodes = 1 if mpi == "pmix" else 2  # its servers cannot share a machine
    job = submit(
        "sbatch", f"--nodes={nodes}", "--ntasks=3", "--wrap", f"! {killed} && ! test -e out && {srun} {command}"
    )
    assert ending(job) == "COMPLETED", log(tmp_path)
    check(tmp_path)
    if mpi == "pmi2":  # the ranks are in step. The MPICH of the tests has no PMIx
        assert "share of" not in log(tmp_path)


def test_a_job_that_inherits_the_variables_of_a_step_runs_alone(submit, tmp_path):
    command = shlex.join(map(str, ("megatron-ckpt", "reshape", corpus.BLOOM.path, "out", *DEGREES)))
    job = submit("sbatch", "--wrap", command, SLURM_STEP_NUM_TASKS=4, SLURM_STEP_ID=0)
    assert ending(job) == "COMPLETED", log(tmp_path)
    check(tmp_path)


def test_the_four_step_job(submit, tmp_path):
    """With the offline form of step 2. jobs/test_pipeline.py has the trainer's part."""
    (tmp_path / "resave.sh").write_text('megatron-ckpt reshape "$1" "$2" --for-deepspeed current\n')
    (tmp_path / "train.sh").write_text('cp "$1/latest_universal" trained\n')
    scripts = ("work", "resave.sh", "train.sh", "--target_tp", 1, "--target_pp", 1, "--target_dp", 1)
    job = submit(
        "sbatch",
        SCRIPTS / "four_steps.sbatch",
        corpus.BLOOM.path,
        *scripts,
        TOOLS=corpus.REPOSITORY / "tools/checkpoint",
    )
    assert ending(job) == "COMPLETED", log(tmp_path)
    assert (tmp_path / "trained").read_text() == "global_step3"
    assert megatron_ext.diff(corpus.BLOOM.path, tmp_path / "work/universal").differences == []


def test_a_job_resumes_from_the_last_good_checkpoint_at_its_own_size(submit, tmp_path):
    corpus.BLOOM.copy(tmp_path / "run")
    (tmp_path / "run/global_step4").mkdir()
    (tmp_path / "train.sh").write_text('cp -r "$1" loaded\n')
    job = submit("sbatch", "--nodes", 2, SCRIPTS / "resume_last_good.sbatch", "run", 2, 3, "train.sh", GPUS=12)
    assert ending(job) == "COMPLETED", log(tmp_path)
    assert megatron_ext.inspect(tmp_path / "loaded").topology == {"tp": 2, "pp": 3, "dp": 2, "ep": 1}
    assert megatron_ext.diff(corpus.BLOOM.path, tmp_path / "loaded").same

"""Starts the tests in tests/ranks under mpirun."""

import sys

from support.command import run
from support.corpus import REPOSITORY

RANKS = 12  # TP4 PP3


def test_real_deepspeed_jobs():
    pytest = (sys.executable, "-m", "pytest", "--with-mpi", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/ranks")
    silent = ("sh", "-c", 'exec "$@" > /dev/null 2>&1', "sh")  # every rank gets the same results
    done = run("mpirun", "-n", 1, *pytest, ":", "-n", RANKS - 1, *silent, *pytest, cwd=REPOSITORY, timeout=3000)
    summary = done.stdout.splitlines()[-1]
    assert " passed" in summary and "skipped" not in summary

"""Starts the tests in the folders named jobs under mpirun."""

import sys

import pytest

from support.command import run
from support.corpus import REPOSITORY

FILES = sorted(str(path.relative_to(REPOSITORY)) for path in REPOSITORY.glob("tests/**/jobs/test_*.py"))


@pytest.mark.parametrize("path", FILES)
def test_real_deepspeed_jobs(path):
    """One launch for each file: every job leaves gloo threads behind, which slow the later ones."""
    ranks = 12 if path.endswith("test_pipeline.py") else 4
    words = (sys.executable, "-m", "pytest", "--with-mpi", "-q", "--tb=short", "-p", "no:cacheprovider", path)
    silent = ("sh", "-c", 'exec "$@" > /dev/null 2>&1', "sh")  # every rank gets the same results
    done = run("mpirun", "-n", 1, *words, ":", "-n", ranks - 1, *silent, *words, cwd=REPOSITORY, timeout=3000)
    summary = done.stdout.splitlines()[-1]
    assert " passed" in summary and "skipped" not in summary

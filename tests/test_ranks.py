"""Starts the tests in tests/ranks under mpirun."""

import sys

import pytest

from support.command import run
from support.corpus import REPOSITORY

FILES = sorted(path.name for path in REPOSITORY.glob("tests/ranks/test_*.py"))


@pytest.mark.parametrize("name", FILES)
def test_real_deepspeed_jobs(name):
    """One launch for each file: every job leaves gloo threads behind, which slow the later ones."""
    ranks, path = 12 if name == "test_pipeline.py" else 4, f"tests/ranks/{name}"
    words = (sys.executable, "-m", "pytest", "--with-mpi", "-q", "--tb=short", "-p", "no:cacheprovider", path)
    silent = ("sh", "-c", 'exec "$@" > /dev/null 2>&1', "sh")  # every rank gets the same results
    done = run("mpirun", "-n", 1, *words, ":", "-n", ranks - 1, *silent, *words, cwd=REPOSITORY, timeout=3000)
    summary = done.stdout.splitlines()[-1]
    assert " passed" in summary and "skipped" not in summary

"""Runs megatron-ckpt and the scripts as a user does: in a process of their own."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support.corpus import REPOSITORY

BIN = Path(sys.executable).parent
# Under mpirun, a child must not take itself for a rank.
ENVIRONMENT = {key: value for key, value in os.environ.items() if not key.startswith(("PMI_", "MPI_LOCAL"))}
ENVIRONMENT["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
COMMAND = [sys.executable, "-m", "megatron_ext"]
HALTING = [sys.executable, str(Path(__file__).with_name("halting.py"))]


def tallies(output):
    """What halting.py reports: each rank's changes and bytes."""
    return [tuple(map(int, found)) for found in re.findall(r"made (\d+) changes and wrote (\d+) bytes", output)]


def run(*words, status=0, env=None, timeout=600, **options):
    environment = ENVIRONMENT | {key: str(value) for key, value in (env or {}).items()}
    words = list(map(str, words))
    done = subprocess.run(words, capture_output=True, text=True, env=environment, timeout=timeout, **options)
    assert status is None or done.returncode == status, f"{done.stdout[-20000:]}\n{done.stderr[-5000:]}"
    return done


def cli(*words, **options):
    done = run(*COMMAND, *words, **options)
    assert "Traceback" not in done.stderr
    return done


def refusal(*words, **options):
    return cli(*words, status=2, **options).stderr


def script(name, *words, **options):
    return run(sys.executable, REPOSITORY / "tools/checkpoint" / f"{name}.py", *words, **options)

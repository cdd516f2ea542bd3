"""The package as users get it: from a wheel, and from a git URL."""

import shutil
import sys

import pytest

from support.command import run
from support.corpus import REPOSITORY


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_demo_runs_outside_the_checkout(way, large_folder):
    source, venv = large_folder / "source", large_folder / "venv"
    shutil.copytree(
        REPOSITORY, source, ignore=shutil.ignore_patterns(".*", "tests", "build", "*.egg-info", "__pycache__")
    )
    if way == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", large_folder, source)
        package = next(large_folder.glob("*.whl"))
    else:
        for words in (
            ("init",),
            ("add", "."),
            ("-c", "user.name=test", "-c", "user.email=test@test", "commit", "-m", "All"),
        ):
            run("git", *words, cwd=source)
        package = f"git+{source.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-compile", package)
    shutil.rmtree(source)
    output = run(venv / "bin/megatron-ckpt", "demo", cwd=large_folder).stdout
    assert "TP4 PP3" in output and "No differences" in output
    assert (
        "megatron-ext[train]"
        in run(venv / "bin/python", "-c", "import megatron_ext.training", status=1, cwd=venv).stderr
    )

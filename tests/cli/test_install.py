"""The package as users get it: from a wheel, and from a git URL."""

import os
import shutil
import sys

import pytest
import tomllib

from support.command import run
from support.corpus import REPOSITORY, TRAINER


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
    assert "--safe_serialization" in run(venv / "bin/zero_to_fp32", "--help", cwd=large_folder).stdout
    output = run(venv / "bin/megatron-ckpt", "demo", cwd=large_folder).stdout
    assert "TP4 PP3" in output and "No differences" in output
    assert (
        "megatron-ext[train]"
        in run(venv / "bin/python", "-c", "import megatron_ext.training", status=1, cwd=venv).stderr
    )


def test_a_clone_runs_with_the_lowest_versions_that_we_declare(large_folder):
    """.ci/run names the oldest Python too, where the machine has it."""
    declared = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    python = large_folder / "venv/bin/python"
    run(os.environ.get("OLDEST_PYTHON") or sys.executable, "-m", "venv", "--without-pip", large_folder / "venv")
    pins = [requirement.replace(">=", "==") for requirement in declared]
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", "--only-binary", ":all:", *pins)

    assert "No differences" in run(python, "-m", "megatron_ext", "demo", cwd=REPOSITORY).stdout
    assert "--zero-stage" in run(python, "-m", "megatron_ext", "reshape", "-h", cwd=REPOSITORY).stdout
    assert "Missing argument" in run(python, "-m", "megatron_ext", "reshape", cwd=REPOSITORY, status=2).stderr
    elsewhere = {"cwd": large_folder, "env": {"PYTHONPATH": ""}}
    for script in REPOSITORY.glob("tools/checkpoint/*.py"):
        assert "usage:" in run(python, script, "--help", **elsewhere).stdout
    run(python, REPOSITORY / "tools/checkpoint/zero_to_fp32.py", TRAINER.path, "out", "--format", "hf", **elsewhere)
    assert (large_folder / "out/config.json").exists()

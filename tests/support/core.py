"""Megatron-Core's saves, and real jobs of its releases 0.16.1 and 0.21.0."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import megatron_ext
from support import corpus
from support.reference import assert_same

NEW, OLD = "0.21.0", "0.16.1"
CASES = {name: corpus.Case(root) for name, root in corpus.folders("megatron-core").items()}
CORRUPT = CASES["mcore-gpt-full-corrupt-tp1pp2dp2-mc0.19.2"]
MOE = CASES["mcore-moe-dpr-ep2-tp1pp1dp4-mc0.21.0"]
OLDEST = CASES["mcore-llama-modelspace-tp2pp1dp2-mc0.12.3"]
ITERATION = "iter_0000003"


def each(wanted=lambda case: True):
    cases = [case for case in CASES.values() if case is not CORRUPT and wanted(case)]
    return pytest.mark.parametrize("case", cases, ids=[case.name for case in cases])


def copy_of(case, target):
    shutil.copytree(case.path, target, copy_function=shutil.copyfile)
    for folder in [target, *target.rglob("*/")]:
        folder.chmod(0o755)
    return target


def states_in(tensors):
    """{(name, state): tensor}, of a case's truth or of what a job has recorded."""
    return {tuple(key.split("/")[1:]): tensor for key, tensor in tensors.items() if key.startswith("whole/")}


def states_read_from(path):
    """The same, as open_checkpoint gives them."""
    opened = megatron_ext.open_checkpoint(path)
    by_state = {state: opened.state(state) for state in ("fp32", "exp_avg", "exp_avg_sq")}
    return {(name, state): torch.from_numpy(tensors[name]) for state, tensors in by_state.items() for name in tensors}


def assert_same_states(found, expected):
    assert_same(found, expected)
    assert expected


@cache
def _server(release):
    folder = Path(sys.prefix) / f"megatron-core-{release}"
    assert folder.is_dir(), "tests/run installs it"
    environment = os.environ | {"PYTHONWARNINGS": "ignore", "PYTHONPATH": f"{folder}:{corpus.REPOSITORY / 'tests'}"}
    command = [sys.executable, "-m", "support.core_job"]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _run(case, words, release, out):
    server = _server(release)
    print(json.dumps(list(map(str, [case.root, "--out", out, *words]))), file=server.stdin, flush=True)
    assert server.stdout.readline() == "0\n", (out / "log").read_text()[-9000:]


def train(case, *words, release=NEW):
    """Gives the job's losses, its rates, and under 'recorded' what it held at step 3."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        _run(case, [*words, "--record", out / "recorded"], release, out)
        return json.loads((out / "result.json").read_text()) | {"recorded": load_file(out / "recorded")}


def _degrees(result):
    found = {word[:2].lower(): word[2:] for word in result.topology.split()}
    return [word for key in ("tp", "pp", "dp", "ep") for word in (f"--{key}", found.get(key, 1))]


def resume(case, result, *words, release=NEW):
    """A job of this case, with the flags that a command has printed."""
    return train(case, *_degrees(result), "--vpp", 1, *result.flags, *words, release=release)


def logits(result, ids, *words):
    """Of the model that the printed flags alone build and load, in fp32."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        save_file({"input_ids": ids}, out / "ids")
        job = ["--seq-length", ids.shape[1], "--micro-batch-size", 1, "--lr", 0, "--use-distributed-optimizer"]
        _run(OLDEST, ["--bare", "--logits", out / "ids", *_degrees(result), *job, *result.flags, *words], NEW, out)
        return load_file(out / "logits.safetensors")["logits"]


def new_case(folder, like, flags="", save_flags="", dtype="bf16", model=None, **topology):
    """Trains a case with other flags, degrees or sizes, and saves it."""
    meta = {**like.meta, "megatron_flags": f"{like.meta['megatron_flags']} {flags}", "dtype": dtype}
    meta["topology"] = {"tp": 1, "pp": 1, "dp": 1, "ep": 1, "vpp": 1, **topology}
    meta["model"] = like.meta["model"] | (model or {})
    folder.mkdir()
    (folder / "meta.json").write_text(json.dumps(meta))
    run = train(corpus.Case(folder), "--save", folder / "checkpoint", *save_flags.split())
    save_file(run.pop("recorded"), folder / "truth.safetensors")
    (folder / "meta.json").write_text(json.dumps(meta | run))
    return corpus.Case(folder)

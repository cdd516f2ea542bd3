"""The real checkpoints: those in tests/data, and the whole corpus where it lies beside the clone."""

import json
import os
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
from safetensors.torch import load_file

REPOSITORY = Path(__file__).resolve().parents[2]
SHARED = REPOSITORY.parent / "shared"
ROOTS = [REPOSITORY / "tests/data"]
if not os.environ.get("MEGATRON_EXT_QUICK_TESTS"):
    ROOTS.append(SHARED)


def folders(kind):
    return dict(sorted({p.name: p for root in reversed(ROOTS) for p in root.glob(f"{kind}/*/")}.items()))


@dataclass
class Case:
    root: Path

    @property
    def name(self):
        return self.root.name

    @property
    def path(self):
        return self.root / "checkpoint"

    @cached_property
    def meta(self):
        return json.loads((self.root / "meta.json").read_text())

    @cached_property
    def truth(self):
        return load_file(self.root / "truth.safetensors")

    @property
    def is_megatron(self):
        return self.name.startswith(("bloom-", "gpt2-", "mds-", "neox-"))

    @property
    def options(self):
        """The truth's TP rank 0 stands for drifted replicas."""
        return {"replicas": "first"} if "drift" in self.name else {}

    def copy(self, target):
        """A save directory that may be damaged. Gives it and its tag folder."""
        shutil.copytree(self.path, target, copy_function=shutil.copyfile)
        for folder in [target, *target.rglob("*/")]:
            folder.chmod(0o755)
        return target, tag_folder(target)


def tag_folder(save):
    latest = next(Path(save).rglob("latest"))
    return latest.parent / latest.read_text().strip()


CASES = {name: Case(root) for name, root in folders("checkpoints").items()}

BLOOM = CASES["bloom-fp16-z1-ds060-tp2pp2dp2"]
BLOOM_TP1 = CASES["bloom-fp16-z1-ds060-tp1pp1dp3-3l"]
DRIFTED = CASES["bloom-bf16-ds061git-tp2pp2dp2-lndrift"]
BLOCKED = CASES["mds-head-gpt-bf16-z1-tp2pp2dp1"]
LLAMA = CASES["mds-llama-gqa-bf16-z0-tp2pp2dp1"]
MOE = CASES["mds-moe-nopipe-bf16-z1-ep2dp2"]
NEOX = CASES["neox-v1-fp16-z1-deeper0315-tp2pp1dp3-intervals"]
TRAINER = CASES["hf-trainer-llama-zero3-bf16-dp2-ds0.20.3"]
STAGE_2 = CASES["zero2-fp16-dp3-ds0.20.3"]
STAGE_3 = CASES["zero3-bf16-dp3-ds0.20.3"]


def each(wanted=lambda case: True):
    cases = [case for case in CASES.values() if wanted(case)]
    return pytest.mark.parametrize("case", cases, ids=[case.name for case in cases])


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in sorted(Path(folder).rglob("*")) if p.is_file()}


def further(value, name=None):
    """A case of a sweep that only --exhaustive runs."""
    return pytest.param(value, id=name, marks=pytest.mark.exhaustive)

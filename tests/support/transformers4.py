"""Runs transformers 4.57 in a process of its own. tests/run installs it."""

import sys
import tempfile
from pathlib import Path

import torch

from support.command import run

PACKAGES = Path(sys.prefix) / "transformers4"
_FORWARD = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.57")
outputs = []
for folder, class_name, inputs in torch.load(sys.argv[1]):
    model, report = getattr(transformers, class_name).from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not any(report.values()), (folder, report)
    with torch.no_grad():
        outputs.append(model.eval()(**inputs)[0])
torch.save(outputs, sys.argv[1])
"""


def python(*words):
    return run(sys.executable, *words, env={"PYTHONPATH": PACKAGES})


def outputs(*models):
    """The first output, mostly the logits, of each (folder, class name, inputs). Each must load with nothing amiss."""
    with tempfile.NamedTemporaryFile() as file:
        torch.save([(str(folder), class_name, inputs) for folder, class_name, inputs in models], file.name)
        python("-c", _FORWARD, file.name)
        return torch.load(file.name)

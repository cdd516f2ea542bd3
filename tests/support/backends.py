"""Real jobs under FSDP, DeepSpeed or neither. support/backend_jobs.py runs them, and has their `Settings`."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from support.command import ENVIRONMENT

SAVES = {"trainer": "checkpoint/checkpoint-3", "lightning": "checkpoint/step3.ckpt"}
TIED = {"tie_word_embeddings": True}


class JobFailedError(Exception):
    pass


@dataclass
class Run:
    folder: Path
    settings: dict
    observed: dict

    @property
    def save(self):
        return self.folder / SAVES.get(self.settings.get("writer"), "checkpoint")

    @property
    def state(self):
        return self.observed["state"]


class Backends:
    """One process that forks each job's ranks."""

    def __init__(self, root):
        self.root = root
        self.runs = {}
        self.count = 0
        self.log = (root / "log").open("w")
        program = [sys.executable, "-P", Path(__file__).with_name("backend_jobs.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        self.process = subprocess.Popen(program, env=ENVIRONMENT, text=True, bufsize=1, **pipes)

    def close(self):
        self.process.communicate(timeout=60)
        self.log.close()

    def _run(self, settings, source):
        self.count += 1
        folder = self.root / str(self.count)
        print(json.dumps({"folder": str(folder), "settings": settings, "source": source}), file=self.process.stdin)
        if failure := json.loads(self.process.stdout.readline()):
            raise JobFailedError(failure + (self.root / "log").read_text()[-6000:])
        return Run(folder, settings, torch.load(folder / "observed.pt"))

    def train(self, **settings):
        """The same settings give the same run, so its save must be left as it is."""
        key = json.dumps(settings, sort_keys=True)
        if key not in self.runs:
            self.runs[key] = self._run(settings, None)
        return self.runs[key]

    def resume(self, run, path, tolerance=1e-5, **changes):
        """Resumes in the real loader, and asserts that the live state is the run's and that the losses follow."""
        resumed = self._run(run.settings | changes, str(path))
        trained = {key.split("/")[1] for key in run.state if key.startswith("tp0/")}
        assert trained
        for key, tensor in run.state.items():
            if key.startswith("tp0/"):
                assert torch.equal(resumed.state[key], tensor), key
            elif key.startswith("module/") and key.split("/")[1] not in trained and "lm_head" not in key:
                assert torch.equal(resumed.state[key].to(tensor.dtype), tensor), key
        assert resumed.observed["adam_steps"] == [3]
        assert sorted(resumed.observed["losses"]) == [4, 5, 6, 7]
        for step, loss in resumed.observed["losses"].items():
            assert abs(loss - run.observed["losses"][step]) <= tolerance, step
        return resumed

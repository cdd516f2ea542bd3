"""A format that implements the protocol gets every command that only reads, with no code outside its own."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import megatron_ext
from megatron_ext.comparing import checkpoints
from megatron_ext.core.checkpoint import Location
from megatron_ext.core.differences import Difference, DifferenceKind
from megatron_ext.core.errors import NotFoundError
from megatron_ext.core.notes import Note
from megatron_ext.core.problems import Fault, FaultKind
from megatron_ext.formats import registry
from megatron_ext.formats.protocol import Hints
from megatron_ext.formats.weights_alone import WeightsAlone
from megatron_ext.trainers import model_folder


class NestedFormat(WeightsAlone):
    """Keeps its weights in nested/own.safetensors, where no other format looks."""

    name = "nested"

    def find(self, path, tag):
        if not (path / "nested").is_dir():
            raise NotFoundError(f"{path} is not nested.")
        return Location(path / "nested/own.safetensors")

    def read(self, path, location, hints):
        return model_folder.read(self.name, location.folder, hints.check_crc)

    def faults(self, checkpoint):
        if (checkpoint.location.folder.parent / "unfinished").exists():
            return [Fault(FaultKind.STRUCTURE, "nested", Note.of("damage-was-refused", refusal="It is unfinished."))]
        return []


@pytest.fixture
def nested(tmp_path, monkeypatch):
    named = registry.named
    monkeypatch.setitem(registry._MODULES, NestedFormat.name, "")
    monkeypatch.setattr(registry, "named", lambda name: NestedFormat() if name == NestedFormat.name else named(name))
    (tmp_path / "save/nested").mkdir(parents=True)
    save_file({"w": torch.tensor([1.0, 2.0, 3.0])}, tmp_path / "save/nested/own.safetensors")
    return tmp_path / "save"


def test_it_is_inspected_opened_and_compared(nested, tmp_path):
    assert megatron_ext.inspect(nested).sizes["parameters"] == 3
    assert megatron_ext.open_checkpoint(nested)["w"].tolist() == [1, 2, 3]
    shutil.copy(nested / "nested/own.safetensors", tmp_path / "plain.safetensors")
    assert megatron_ext.diff(nested, tmp_path / "plain.safetensors").same


def test_its_own_faults_are_reported(nested):
    verdict = megatron_ext.verify(nested)
    assert verdict.ok and verdict.files == 1
    (nested / "nested/unfinished").touch()
    (problem,) = megatron_ext.verify(nested).problems
    assert (problem.kind, problem.subject, problem.message) == ("structure", "nested", "It is unfinished.")
    assert "It is unfinished." in megatron_ext.inspect(nested).warnings


def test_a_difference_is_data_until_it_is_shown(nested, tmp_path):
    other = tmp_path / "other.safetensors"
    save_file({"w": torch.tensor([1.5, 2.0, 5.0])}, other)
    findings = checkpoints.compare(registry.read(nested, Hints()), registry.read(other, Hints()))
    assert findings.differences == [Difference(DifferenceKind.VALUES, "w", "weight", count=2, largest_gap=2.0)]
    assert megatron_ext.diff(nested, other).differences == ["w/weight: 2 values differ, by up to 2"]

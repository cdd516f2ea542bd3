"""One declaration gives an option's flag, its keyword, and its part in the identity of a stopped run."""

import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import megatron_ext
from megatron_ext import options
from megatron_ext.cli.main import app
from megatron_ext.commands import writing
from megatron_ext.options import keywords
from megatron_ext.options.declaration import declared_in
from support import corpus
from support.command import run

FC1 = "blocks.0.fc1.weight"


@pytest.fixture
def requests(monkeypatch):
    """The text that each command hands to the engine, which writes nothing."""
    texts = []
    monkeypatch.setattr(writing, "execute", lambda plan, target, sources, request, settings: texts.append(request))
    return texts


def test_help_imports_no_numpy():
    code = "import sys; sys.modules['numpy'] = None; from megatron_ext.cli.main import main; main()"
    assert "--reset-moments-of" in run(sys.executable, "-c", code, "edit", "--help", env={"COLUMNS": 200}).stdout


def test_a_keyword_means_the_same_in_every_command():
    kinds = [getattr(options, name) for name in options.__all__ if name.endswith("Options")]
    for kind in kinds:
        for option in declared_in(kind):
            other = keywords.by_keyword()[option.keyword]
            assert option.takes == other.takes and option.choices == other.choices
            assert option.is_in_request == other.is_in_request


def test_another_commands_keyword_is_a_type_error(tmp_path):
    with pytest.raises(TypeError, match="unexpected keyword argument 'freeze'"):
        megatron_ext.reshape(corpus.STAGE_2.path, tmp_path / "out", freeze=FC1)


@pytest.mark.parametrize(
    ("command", "case", "flags", "given"),
    [
        ("reshape", corpus.STAGE_2, "", {"dp": None, "args": {}, "keep_fp32": (), "check_crc": 1}),
        ("reshape", corpus.STAGE_2, "--dp 3 --workers 1 --no-fsync", {"dp": 3, "overwrite": True}),
        ("reshape", corpus.BLOOM, "--arg num-attention-heads=8", {"args": {"num_attention_heads": 8}}),
        ("reshape", corpus.BLOOM, "--pipeline-parts 0,5,11", {"pipeline_parts": (0, 5, 11)}),
        ("reshape", corpus.STAGE_2, "--accept-loss RANK_STATE", {"accept_loss": "rank-state"}),
        ("edit", corpus.STAGE_2, f"--reset-moments-of {FC1} --drop gate.*", {"reset_moments": FC1, "drop": "gate.*"}),
        ("export", corpus.STAGE_2, "", {}),
        ("export", corpus.STAGE_2, "--max-shard-size 2KB", {"max_shard_size": 2e3}),
        ("export", corpus.STAGE_2, "--strip-prefix gate.", {"rename_prefix": {"gate.": ""}}),
    ],
)
def test_a_request_is_the_same_from_the_command_line_and_python(command, case, flags, given, requests, tmp_path):
    app([command, str(case.path), str(tmp_path / "out"), *flags.split()], standalone_mode=False)
    getattr(megatron_ext, command)(case.path, tmp_path / "out", **given)
    typed, called = requests
    assert typed == called


def test_a_request_is_the_same_however_a_path_is_spelt(requests, tmp_path, monkeypatch):
    config = corpus.tag_folder(corpus.TRAINER.path).parent / "config.json"
    monkeypatch.chdir(config.parent)
    for spelling in (config, "config.json"):
        megatron_ext.export(corpus.TRAINER.path, tmp_path / "out", format="hf", config=spelling)
    absolute, relative = requests
    assert absolute == relative


def test_requests_for_other_results_differ(requests, tmp_path):
    choices = [
        {},
        {"zero_stage": 0},
        {"check_crc": False},
        {"accept_loss": "optimizer-state"},
        {"reset_moments": True},
        {"reset_moments": FC1},
        {"freeze": FC1},
        {"drop": FC1},
        {"function": lambda name, array: array * 2},
        {"function": lambda name, array: array * 3},
        {"replace": {FC1: np.zeros((19, 13))}},
        {"replace": {FC1: np.ones((19, 13))}},
    ]
    for given in choices:
        megatron_ext.edit(corpus.STAGE_2.path, tmp_path / "out", **given)
    assert len(set(requests)) == len(choices)


def test_new_values_with_the_same_bytes_in_another_dtype_are_another_request(requests, tmp_path):
    halves = np.ones((19, 13), np.float16)
    for array in (halves, halves.view(ml_dtypes.bfloat16)):
        megatron_ext.edit(corpus.STAGE_2.path, tmp_path / "out", replace={FC1: array})
    assert len(set(requests)) == 2


def test_new_values_from_another_file_that_is_read_anyway_are_another_request(requests, tmp_path):
    save, tag_folder = corpus.STAGE_2.copy(tmp_path / "save")
    paths = [tag_folder / "zeros.safetensors", tag_folder / "ones.safetensors"]  # both are copied along
    for value, path in enumerate(paths):
        save_file({FC1: np.full((19, 13), value, np.float32)}, path)
    for path in paths:
        megatron_ext.edit(save, tmp_path / "out", replace=path)
    assert len(set(requests)) == 2

"""Files and values as people really have and type them give the result of clean ones."""

import json
import os
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import megatron_ext
from megatron_ext import CheckpointError
from megatron_ext.core.errors import DamagedError
from support import corpus, reference
from support.command import cli, refusal
from support.corpus import BLOOM, NEOX, STAGE_2, STAGE_3, TRAINER
from support.synthetic import saved_at_stage_0

APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        \xff\xfe"


def litter(root):
    """As after a round trip through a Mac, a Windows share and Jupyter."""
    for path in list(root.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(APPLE_DOUBLE)
    for folder in [root, *(path for path in root.rglob("*") if path.is_dir())]:
        for name in (".DS_Store", "Icon\r", "Thumbs.db", "config.json:Zone.Identifier"):
            (folder / name).write_bytes(APPLE_DOUBLE)
        (folder / ".ipynb_checkpoints").mkdir()
        (folder / ".ipynb_checkpoints/old-checkpoint.yml").write_text("hidden_size: 4\n")


def results(source, folder):
    """Of each command that reads a save."""
    shutil.rmtree(folder, ignore_errors=True)
    megatron_ext.reshape(source, folder / "reshaped")
    megatron_ext.export(source, folder / "model")
    verdict = megatron_ext.verify(source)
    assert verdict.ok, verdict
    return corpus.contents(folder), verdict, megatron_ext.inspect(source)


@pytest.mark.parametrize("kind", ["trainer", "neox", "universal"])
def test_litter_changes_nothing(kind, tmp_path):
    save = tmp_path / "save"
    if kind == "universal":
        megatron_ext.to_universal(BLOOM.path, save / "global_step3")
    else:
        {"trainer": TRAINER, "neox": NEOX}[kind].copy(save)
    clean = results(save, tmp_path / "out")
    shutil.copytree(save, tmp_path / "copy")
    litter(save)
    assert results(save, tmp_path / "out") == clean
    assert megatron_ext.diff(save, tmp_path / "copy").same


def test_a_dst_with_only_litter_is_empty(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/.DS_Store").write_bytes(APPLE_DOUBLE)
    megatron_ext.export(STAGE_2.path, tmp_path / "out")
    reference.assert_same(load_file(tmp_path / "out/model.safetensors"), reference.true_model(STAGE_2))


@pytest.mark.parametrize("name", ["Screenshot at 9.41.00\u202fAM.png", os.fsdecode(b"r\xe9sum\xe9.txt"), "two\nlines"])
def test_any_file_in_a_trainers_folder_goes_along(name, tmp_path):
    _, tag = TRAINER.copy(tmp_path / "save")
    (tag.parent / name).write_bytes(b"mine")
    megatron_ext.reshape(tag.parent, tmp_path / "out")
    assert (tmp_path / "out" / name).read_bytes() == b"mine"
    assert megatron_ext.verify(tmp_path / "out").ok


@pytest.mark.parametrize("given", ["", "latest"])
@pytest.mark.parametrize("is_absolute", [False, True])
def test_latest_may_be_a_link(given, is_absolute, tmp_path):
    save, tag = STAGE_2.copy(tmp_path / "save")
    clean = results(save / given, tmp_path / "out")
    shutil.copytree(tag, save / "global_step9")
    (save / "latest").unlink()
    (save / "latest").symlink_to(tag if is_absolute else tag.name)
    assert results(save / given, tmp_path / "out") == clean


def test_latest_may_lead_to_a_trainers_folder_or_nowhere(tmp_path):
    _, tag = TRAINER.copy(tmp_path / "run")
    link = tag.parent.with_name("latest")
    link.symlink_to(tag.parent.name)
    assert megatron_ext.inspect(link.parent).path == str(tag)
    for target in ("gone", ".", "latest"):
        link.unlink()
        link.symlink_to(target)
        with pytest.raises(CheckpointError, match="is a link that leads to no checkpoint"):
            megatron_ext.inspect(link.parent)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_as_windows_saves_them(encoding, tmp_path):
    save, tag = NEOX.copy(tmp_path / "save")
    megatron_ext.reshape(save, tmp_path / "clean", tp=1)
    for path in [save / "latest", *tag.glob("configs/*")]:
        path.write_bytes(path.read_text().encode(encoding))
    megatron_ext.reshape(save, tmp_path / "out", tp=1)
    assert corpus.contents(tmp_path / "out") == corpus.contents(tmp_path / "clean")


@pytest.mark.parametrize("dtype", ["BF16", " bf16", "torch.bfloat16", torch.bfloat16, ml_dtypes.bfloat16])
def test_a_dtype_in_any_spelling(dtype, tmp_path):
    megatron_ext.export(TRAINER.path, tmp_path / "out", dtype=dtype, format="HF")
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"
    assert load_file(tmp_path / "out/model.safetensors")["model.norm.weight"].dtype == torch.bfloat16


def test_numbers_and_flags_as_deepspeed_spells_them(tmp_path):
    megatron_ext.reshape(STAGE_2.path, tmp_path / "clean", zero_stage=3, sub_group_size=1000, dp=2)
    megatron_ext.reshape(STAGE_2.path, tmp_path / "floats", zero_stage=np.int64(3), sub_group_size=1e3, dp=2.0)
    cli(
        "reshape",
        STAGE_2.path,
        tmp_path / "typed",
        "--zero_stage=3",
        "--sub-group-size",
        "1e3",
        "--dp",
        2,
        "--memory",
        "2e8",
    )
    assert corpus.contents(tmp_path / "floats") == corpus.contents(tmp_path / "clean")
    assert corpus.contents(tmp_path / "typed") == corpus.contents(tmp_path / "clean")
    assert "--dp takes a whole number, not '1.000'" in refusal(
        "reshape", STAGE_2.path, tmp_path / "no", "--dp", "1.000"
    )
    assert "--zero-stage" in cli("reshape", "-h").stdout


def test_a_home_folder_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    STAGE_3.copy(tmp_path / "save")
    (tmp_path / "rules.toml").write_text("version = 1\n")
    assert megatron_ext.inspect("~/save", rules="~/rules.toml").zero_stage == 3


@pytest.mark.parametrize(("name", "terminal"), [(os.fsdecode(b"caf\xe9"), "utf-8"), ("模型", "latin-1")])
def test_a_name_that_the_terminal_cannot_show(name, terminal, tmp_path):
    for command in ("reshape", "to-universal"):
        target = tmp_path / command / name
        assert "Wrote" in cli(command, BLOOM.path, target, env={"PYTHONIOENCODING": terminal}).stdout
    assert "No differences" in cli("diff", tmp_path / "reshape" / name, tmp_path / "to-universal").stdout


def test_todays_8_bit_floats_keep_their_bytes(tmp_path):
    codes = torch.arange(1, 100, dtype=torch.uint8)
    dtypes = (torch.float8_e8m0fnu, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
    module = {f"scale{number}": codes.clone().view(dtype) for number, dtype in enumerate(dtypes)}
    module["weight"] = torch.ones(3)
    megatron_ext.export(saved_at_stage_0(tmp_path / "save", module), tmp_path / "out")
    reference.assert_same(load_file(tmp_path / "out/model.safetensors"), module)
    assert megatron_ext.diff(tmp_path / "save", tmp_path / "out", weights_only=True).same
    assert megatron_ext.verify(tmp_path / "out").ok


def test_4_bit_floats_are_unsupported_and_not_damaged(tmp_path):
    save_file({"packed": torch.ones(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="is F4, and values of under 8 bits are not supported") as refused:
        megatron_ext.inspect(tmp_path)
    assert not isinstance(refused.value, DamagedError)


@pytest.mark.parametrize(
    ("command", "options"),
    [("reshape", {"group_settings": 5}), ("reshape", {"for_deepspeed": 0.2}), ("edit", {"replace": [5]})],
)
def test_a_wrong_argument_is_named(command, options, tmp_path):
    with pytest.raises(CheckpointError, match=f"^{next(iter(options))} takes"):
        getattr(megatron_ext, command)(STAGE_2.path, tmp_path / "out", **options)


@pytest.mark.parametrize("keyword", ["progress", "notify", "function"])
@pytest.mark.parametrize("error", [OSError(28, "mine"), KeyError("mine"), RuntimeError("mine")], ids=repr)
def test_an_error_in_the_callers_function_stays_the_callers(keyword, error, tmp_path):
    def fail(*arguments):
        raise error

    with pytest.raises(type(error)) as raised:
        megatron_ext.edit(STAGE_2.path, tmp_path / "out", freeze="embed", dp=2, **{keyword: fail})
    assert raised.value is error
    assert not (tmp_path / "out").exists()

"""verify names each kind of damage, and no writing command hides it."""

import json
import os
import shutil

import pytest

import megatron_ext
from support import command, corpus
from support.damage import changing, flip_a_bit

LAYER, MODEL = "layer_04-model_01-model_states.pt", "mp_rank_02_model_states.pt"
RANK = "zero_pp_rank_1_mp_rank_02_optim_states.pt"


def remove(folder, pattern):
    for path in folder.glob(pattern):
        path.unlink()


def pointer(folder):
    (folder / RANK).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 99\n")


def later_step(folder):
    with changing(folder / MODEL) as saved:
        saved["global_steps"] = saved["iteration"] = 4


def later_optimizer(folder):
    with changing(folder / RANK) as saved:
        for group in saved["optimizer_state_dict"]["base_optimizer_state"]["param_groups"]:
            group["step"] += 1


def stale_master(folder):
    with changing(folder / LAYER) as saved:
        saved["mlp.dense_h_to_4h.weight"][3:9] += 1


def broken_tie(folder):
    with changing(folder / "zero_pp_rank_0_mp_rank_02_optim_states.pt") as saved:
        saved["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["exp_avg"][:64] += 1


def not_a_number(folder):
    with changing(folder / RANK) as saved:
        saved["optimizer_state_dict"]["base_optimizer_state"]["state"][1]["exp_avg_sq"][5] = float("nan")


def wrong_rank(folder):
    shutil.copy(folder / RANK.replace("rank_02", "rank_03"), folder / RANK)


DAMAGE = {
    "missing rank": (lambda folder: remove(folder, RANK), RANK),
    "missing last DP rank": (lambda folder: remove(folder, "zero_pp_rank_1_*"), "zero_pp_rank_1_mp_rank_00"),
    "missing model file": (lambda folder: remove(folder, MODEL), MODEL),
    "missing shard": (lambda folder: remove(folder, LAYER), LAYER),
    "missing layer": (lambda folder: remove(folder, "layer_04-*"), "layer_04"),
    "truncated": (lambda folder: os.truncate(folder / RANK, 9000), RANK),
    "empty": (lambda folder: os.truncate(folder / LAYER, 0), LAYER),
    "pointer": (pointer, "git lfs pull"),
    "crc": (lambda folder: flip_a_bit(folder / RANK), RANK),
    "later step": (later_step, MODEL),
    "later optimizer": (later_optimizer, RANK),
    "stale master": (stale_master, "4.mlp.dense_h_to_4h.weight"),
    "another rank's file": (wrong_rank, "disagree"),
    "broken tie": (broken_tie, "word_embeddings.weight"),
    "nan": (not_a_number, "exp_avg_sq has 1 NaN"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_and_never_laundered(kind, tmp_path):
    save, folder = corpus.BLOOM.copy(tmp_path / "save")
    harm, named = DAMAGE[kind]
    harm(folder)
    verdict = json.loads(command.cli("verify", save, "--json", status=1).stdout)
    assert not verdict["ok"]
    assert named in " ".join(problem["message"] for problem in verdict["problems"])
    for write, options in (
        (megatron_ext.reshape, {"tp": 4}),
        (megatron_ext.reshape, {"dp": 3}),
        (megatron_ext.to_universal, {}),
    ):
        if kind == "nan":  # it is carried over, and found there
            write(save, tmp_path / "out/tag", overwrite=True, **options)
            assert not megatron_ext.verify(tmp_path / "out/tag").ok
            shutil.rmtree(tmp_path / "out")
        else:
            with pytest.raises(megatron_ext.CheckpointError):
                write(save, tmp_path / "out", **options)
            assert [path.name for path in tmp_path.iterdir()] == ["save"]


def test_crcs_are_checked_unless_told_not_to(tmp_path):
    save, folder = corpus.STAGE_3.copy(tmp_path / "save")
    path = next(folder.glob("*rank_1_*optim_states.pt"))
    flip_a_bit(path)
    message = command.refusal("reshape", save, tmp_path / "out", "--dp", 2)
    assert path.name in message and "--no-check-crc" in message
    command.cli("reshape", save, tmp_path / "out", "--dp", 2, "--no-check-crc")
    assert "1 " in command.cli("diff", corpus.STAGE_3.path, tmp_path / "out", status=1).stdout


def test_drifted_replicas_are_named_with_their_size():
    assert "layernorm" in command.cli("verify", corpus.DRIFTED.path, status=1).stdout
    assert {problem.kind for problem in megatron_ext.verify(corpus.DRIFTED.path).problems} == {"drift"}


def test_a_universal_checkpoint_and_an_export_are_verified(tmp_path):
    megatron_ext.to_universal(corpus.LLAMA.path, tmp_path / "tag")
    megatron_ext.export(corpus.LLAMA.path, tmp_path / "model", max_shard_size=50_000)
    command.cli("verify", tmp_path / "tag")
    command.cli("verify", tmp_path / "model")
    shutil.rmtree(tmp_path / "tag/zero/3.mlp.dense_4h_to_h.weight")
    shard = next(tmp_path.glob("model/model-00002*"))
    os.truncate(shard, shard.stat().st_size - 1)
    assert "3.mlp.dense_4h_to_h.weight" in command.cli("verify", tmp_path / "tag", status=1).stdout
    assert shard.name in command.cli("verify", tmp_path / "model", status=1).stdout

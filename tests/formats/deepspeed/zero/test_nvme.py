"""Stage 3 with its optimizer on NVMe. DeepSpeed needs libaio to write such a save, so most are made from others."""

import os
import shutil

import pytest
import torch

import megatron_ext
from support import corpus, reference
from support.corpus import STAGE_3, Case
from support.damage import changing
from support.variants import assert_true_states, exported, refused, saved_states, told, update_model_files

REAL = [Case(root) for name, root in corpus.folders("cases").items() if name == "nvme-z3"]


def swap_out(tensor, name, folder):
    """Gives the tensor that stays in the optimizer file."""
    raw = tensor.detach().numpy().tobytes()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.tensor.swp").write_bytes(raw + b"\xff" * (-len(raw) % 1024))
    empty = torch.empty(0)
    empty.ds_id = name
    return empty


def offload(folder, swap_folder=lambda rank: f"rank{rank:02d}"):
    """Swaps the first sub-group out. The second stays, as a small one does."""
    for rank, path in enumerate(sorted(folder.glob("*optim_states.pt"))):
        own = folder / "offloaded_tensors" / swap_folder(rank)
        with changing(path) as saved:
            state = saved["optimizer_state_dict"]
            state["fp32_flat_groups"][0] = swap_out(state["fp32_flat_groups"][0], "0_21", own)
            entry = state["optimizer_state_dict"]["state"][0]
            for key in ("exp_avg", "exp_avg_sq"):
                entry[key] = swap_out(entry[key], f"{key}-0_21", own)
    update_model_files(folder, zero={"offload_optimizer": {"device": "nvme", "nvme_path": "/nvme"}})


@pytest.fixture
def save(tmp_path):
    save, folder = STAGE_3.copy(tmp_path / "save")
    offload(folder)
    return save


@pytest.mark.parametrize("case", REAL, ids=lambda case: case.name)
def test_a_real_save_has_the_live_masters_and_moments(case, tmp_path):
    megatron_ext.reshape(case.path, tmp_path / "out", dp=3, zero_stage=2)
    truth = {key: tensor for key, tensor in reference.true_states(case).items() if key[1] != "step"}
    reference.assert_same(saved_states(tmp_path / "out"), truth)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_result_is_an_ordinary_save(save, stage, tmp_path):
    assert megatron_ext.verify(save).problems == []
    result = megatron_ext.reshape(save, tmp_path / "out", dp=2, zero_stage=stage)
    assert_true_states(STAGE_3, tmp_path / "out")
    assert not any("offloaded_tensors" in name for name in result.files)
    assert '"device": "cpu"' in told(result)
    assert megatron_ext.diff(save, tmp_path / "out").differences == []


def test_a_universal_folder_gets_no_swap_files(save, tmp_path):
    result = megatron_ext.to_universal(save, tmp_path / "universal/tag", accept_loss="frozen-weights")
    assert not any(name.endswith(".swp") for name in result.files)
    assert "offloaded to NVMe" in told(result)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (os.unlink, "exp_avg-0_21.tensor.swp is missing"),
        (lambda path: os.truncate(path, 1024), "exp_avg-0_21.tensor.swp was truncated"),
        (lambda path: os.truncate(path, path.stat().st_size - 4), "exp_avg-0_21.tensor.swp was truncated"),
        (lambda path: shutil.rmtree(path.parents[1]), "offloaded_tensors is missing"),
        (lambda path: shutil.copy(path.parents[1] / "rank00" / path.name, path), "hold the same partition"),
    ],
)
def test_damaged_swap_files_are_refused(save, damage, complaint, tmp_path):
    damage(corpus.tag_folder(save) / "offloaded_tensors/rank01/exp_avg-0_21.tensor.swp")
    with refused(complaint):
        megatron_ext.reshape(save, tmp_path / "out")
    assert complaint in megatron_ext.verify(save).problems[0].message


def test_an_older_release_keeps_only_one_ranks_files(tmp_path):
    save, folder = STAGE_3.copy(tmp_path / "save")
    offload(folder, swap_folder=lambda rank: "")
    update_model_files(folder, ds_version="0.16.4")
    with refused("holds only one rank's.*nvme_path"):
        megatron_ext.export(save, tmp_path / "out")


def test_an_older_releases_save_of_one_rank_is_whole(tmp_path):
    megatron_ext.reshape(STAGE_3.path, tmp_path / "one", dp=1)
    offload(corpus.tag_folder(tmp_path / "one"), swap_folder=lambda rank: "")
    update_model_files(corpus.tag_folder(tmp_path / "one"), ds_version="0.16.4")
    megatron_ext.reshape(tmp_path / "one", tmp_path / "out", dp=2, for_deepspeed="current")
    assert_true_states(STAGE_3, tmp_path / "out")


def test_each_node_numbers_its_swap_folders_from_0(save, tmp_path):
    first = save.rename(save.with_name("a")) / "global_step3"
    second = tmp_path / "b/global_step3"
    (second / "offloaded_tensors").mkdir(parents=True)
    for rank in (1, 2):
        (first / f"offloaded_tensors/rank{rank:02d}").rename(second / f"offloaded_tensors/rank{rank - 1:02d}")
        for path in first.glob(f"*zero_pp_rank_{rank}_*"):
            path.rename(second / path.name)
    megatron_ext.reshape(tmp_path, tmp_path / "out", dp=2)
    assert_true_states(STAGE_3, tmp_path / "out")


def test_frozen_weights_that_lay_on_nvme_were_never_saved(save, tmp_path):
    with changing(corpus.tag_folder(save) / "zero_pp_rank_1_mp_rank_00_model_states.pt") as saved:
        saved["frozen_param_fragments"]["frozen_head.1.bias"] = torch.tensor(1, dtype=torch.bfloat16)
    with refused(r"frozen_head\.1\.bias lay on NVMe.*--accept-loss frozen-weights"):
        megatron_ext.reshape(save, tmp_path / "out", zero_stage=2)
    with refused("restores all frozen weights or none"):
        megatron_ext.reshape(save, tmp_path / "out", accept_loss="frozen-weights")
    megatron_ext.export(STAGE_3.path, tmp_path / "base")
    reference.assert_same(exported(save, tmp_path / "out", base=tmp_path / "base"), reference.true_model(STAGE_3))

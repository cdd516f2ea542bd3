"""Saves in which not every DP rank has files of its own under the usual names: Ulysses, MiCS and load_universal."""

import shutil

import pytest
import torch

import megatron_ext
from support import corpus, reference
from support.corpus import STAGE_2, STAGE_3, TRAINER
from support.variants import assert_true_states, exported, refused, told, update_model_files

UNIVERSAL_ON = {"checkpoint": {"load_universal": True}}
SECOND_MODEL_FILE = "zero_pp_rank_1_mp_rank_00_model_states.pt"


def as_ulysses(case, tmp_path, dp, size):
    """Saved at this DP with the names of 0.18.2, and with a micro batch of 3 for each group of `size` ranks."""
    megatron_ext.reshape(case.path, tmp_path / "save", dp=dp)
    folder = corpus.tag_folder(tmp_path / "save")
    batch = {"train_batch_size": 3 * dp // size, "train_micro_batch_size_per_gpu": 3}
    update_model_files(folder, config=batch, ds_version="0.18.2")
    for rank in range(dp):
        for path in list(folder.glob(f"*zero_pp_rank_{rank}_*")):
            path.rename(folder / path.name.replace("mp_rank_00", f"mp_rank_{rank % size:02d}"))
    for path in folder.iterdir():  # so that each records its new name
        torch.save(reference.load(path), path)
    return tmp_path / "save", folder


@pytest.mark.parametrize("case", [STAGE_2, STAGE_3], ids=["stage 2", "stage 3"])
@pytest.mark.parametrize(("dp", "size"), [(4, 2), (4, 4)])
def test_the_number_in_a_name_may_be_the_sequence_rank(case, dp, size, tmp_path):
    save, folder = as_ulysses(case, tmp_path, dp, size)
    verdict = megatron_ext.verify(save)
    assert verdict.problems == [] and not any("Ignoring" in note for note in verdict.notes)
    megatron_ext.reshape(save, tmp_path / "out", dp=3, for_deepspeed="current")
    assert_true_states(case, tmp_path / "out")

    last = next(folder.glob("*zero_pp_rank_3_*optim_states.pt"))
    last.unlink()
    with refused(f"{last.name} is missing"):
        megatron_ext.export(save, tmp_path / "model")


def test_the_ranks_of_a_sequence_take_one_batch(tmp_path):
    save, folder = STAGE_2.copy(tmp_path / "save")  # 0.20.3 shows its Ulysses size of 3 only in the batch
    batch = {"train_batch_size": 4, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}
    update_model_files(folder, config=batch)
    advice = told(megatron_ext.reshape(save, tmp_path / "six", dp=6))
    assert "sequence-parallel size of 3" in advice and "micro batch of 2 and 1 as" in advice
    advice = told(megatron_ext.reshape(tmp_path / "six", tmp_path / "four", dp=4))
    assert "sequence-parallel size of 1" in advice and "micro batch of 1 and 1 as" in advice


def test_a_batch_that_does_not_divide_is_not_taken_for_ulysses(tmp_path):
    save, folder = STAGE_2.copy(tmp_path / "save")
    update_model_files(folder, config={"gradient_accumulation_steps": 1})
    megatron_ext.reshape(save, tmp_path / "twelve", dp=12)
    assert "Ulysses" not in told(megatron_ext.reshape(tmp_path / "twelve", tmp_path / "out", dp=3))


@pytest.mark.parametrize("config_is_saved", [True, False])
def test_only_the_first_shard_group_of_mics_saves(config_is_saved, tmp_path):
    save, folder = STAGE_3.copy(tmp_path / "save")
    update_model_files(folder, zero={"mics_shard_size": 3}, dp_world_size=6)
    if not config_is_saved:
        update_model_files(folder, ds_config="ds_config.json")
    assert megatron_ext.verify(save).problems == []
    reference.assert_same(exported(save, tmp_path / "model"), reference.true_model(STAGE_3))
    assert "turn mics_shard_size off" in told(megatron_ext.reshape(save, tmp_path / "out"))
    assert len(list(tmp_path.glob("out/*/*optim_states.pt"))) == 6
    assert_true_states(STAGE_3, tmp_path / "out")

    for path in folder.glob("*zero_pp_rank_2_*"):
        path.unlink()
    with refused("zero_pp_rank_2_mp_rank_00_model_states.pt is missing"):
        megatron_ext.export(save, tmp_path / "none")


def with_one_model_file(case, tmp_path, written_last=0, **changes):
    save, folder = case.copy(tmp_path / "save")
    first, *others = sorted(folder.glob("*model_states.pt"))
    if written_last:
        shutil.copyfile(others[written_last - 1], first)
    for path in others:
        path.unlink()
    update_model_files(folder, **changes)
    return save


@pytest.mark.parametrize("written_last", [0, 1])
def test_ranks_may_have_overwritten_each_others_model_file(written_last, tmp_path):
    save = with_one_model_file(TRAINER, tmp_path, written_last, config=UNIVERSAL_ON, ds_version="0.17.5")
    megatron_ext.reshape(save, tmp_path / "out", dp=1, for_deepspeed="current")
    assert_true_states(TRAINER, tmp_path / "out")
    reference.assert_same(exported(save, tmp_path / "model"), reference.true_model(TRAINER))


@pytest.mark.parametrize("changes", [{"ds_version": "0.17.5"}, {"config": UNIVERSAL_ON}])
def test_without_that_cause_the_other_model_files_are_missing(changes, tmp_path):
    with refused(f"{SECOND_MODEL_FILE} is missing"):
        megatron_ext.export(with_one_model_file(TRAINER, tmp_path, **changes), tmp_path / "out")


def test_what_only_the_other_model_files_had_is_a_loss(tmp_path):
    save = with_one_model_file(STAGE_3, tmp_path, config=UNIVERSAL_ON, ds_version="0.17.5")
    with refused(r"frozen_head.*one rank's fragments.*gate\.table.*frozen-weights --accept-loss rank-state"):
        megatron_ext.reshape(save, tmp_path / "out")
    with refused("frozen_head.*--base"):
        megatron_ext.export(save, tmp_path / "out")
    megatron_ext.export(STAGE_3.path, tmp_path / "base")
    reference.assert_same(exported(save, tmp_path / "out", base=tmp_path / "base"), reference.true_model(STAGE_3))


def test_a_degree_that_the_hpz_size_does_not_divide_is_named(tmp_path):
    save, folder = STAGE_3.copy(tmp_path / "save")
    update_model_files(folder, zero={"zero_hpz_partition_size": 3})
    advice = told(megatron_ext.reshape(save, tmp_path / "four", dp=4))
    assert "zero_hpz_partition_size of 3 does not divide the number of GPUs, 4" in advice
    assert '"zero_hpz_partition_size": 1' in advice
    assert "zero_hpz" not in told(megatron_ext.reshape(save, tmp_path / "six", dp=6))
    assert "zero_hpz" not in told(megatron_ext.reshape(save, tmp_path / "stage 2", dp=4, zero_stage=2))

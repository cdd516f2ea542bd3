"""reshape --dtype on the real trainers' saves, held against torch's own rounding of the recorded masters."""

import pytest
import torch

import megatron_ext
from megatron_ext import CheckpointError
from support import corpus, reference


def test_a_megatron_run_moves_to_bf16_with_its_arguments(tmp_path):
    result = megatron_ext.reshape(corpus.BLOOM.path, tmp_path / "out", dtype="bf16", for_deepspeed="current")
    assert "--bf16" in result.flags
    old_folder, folder = corpus.tag_folder(corpus.BLOOM.path), corpus.tag_folder(tmp_path / "out")
    assert {path.name for path in folder.glob("*optim*")} == {
        f"bf16_{path.name}" for path in old_folder.glob("*optim*")
    }
    weight = reference.load(folder / "layer_03-model_01-model_states.pt")["mlp.dense_h_to_4h.weight"]
    assert torch.equal(weight, corpus.BLOOM.truth["tp1/3.mlp.dense_h_to_4h.weight/fp32"].bfloat16())
    args = reference.load(folder / "mp_rank_03_model_states.pt")["args"]
    assert (args.fp16, args.bf16, args.params_dtype) == (False, True, torch.bfloat16)
    scaler = reference.load(next(folder.glob("*optim*")))["optimizer_state_dict"]["loss_scaler"]
    assert (scaler.cur_scale, scaler.dynamic) == (1, False)


def test_bf16_optimizer_gives_way_to_zeros_own_with_a_loss_scale(tmp_path):
    megatron_ext.reshape(corpus.LLAMA.path, tmp_path / "out", dtype="fp16", zero_stage=1)
    saved = reference.load(next(corpus.tag_folder(tmp_path / "out").glob("zero_pp*optim*")))["optimizer_state_dict"]
    assert saved["dynamic_loss_scale"] and saved["loss_scaler"].cur_scale == 2**16


def test_a_weight_that_fp16_cannot_hold_is_refused(tmp_path):
    large = {"function": lambda name, array: array + 1e6, "function_of": "value_head.bias"}
    with pytest.raises(CheckpointError, match=r"value_head\.bias has values too large for float16"):
        megatron_ext.edit(corpus.STAGE_2.path, tmp_path / "bf16", dtype="bf16")
        megatron_ext.edit(tmp_path / "bf16", tmp_path / "large", **large)
        megatron_ext.reshape(tmp_path / "large", tmp_path / "out", dtype="fp16")
    assert (tmp_path / "large").exists() and not (tmp_path / "out").exists()

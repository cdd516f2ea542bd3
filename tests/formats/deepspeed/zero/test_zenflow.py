"""ZenFlow at stages 1 and 2. DeepSpeed must compile its CPU Adam to run it, so the saves are made from another."""

import pytest
import torch

import megatron_ext
from support import corpus, reference
from support.damage import changing
from support.variants import assert_true_states, exported, refused, saved_states, told, update_model_files

CASE = corpus.CASES["zero1-bf16-dp2-ds0.20.3"]
ZENFLOW = {"zenflow": {"topk_ratio": 0.2, "update_interval": 4}, "offload_optimizer": {"device": "cpu"}}
MODEL = "mp_rank_00_model_states.pt"


def by_columns(tensor):
    return tensor.t().reshape(tensor.shape) if tensor.dim() == 2 else tensor


@pytest.fixture
def older(tmp_path):
    """As 0.18.2 saves it: the flat buffers have each matrix column by column, and the module is as ever."""
    save, folder = CASE.copy(tmp_path / "save")
    truth = reference.true_states(CASE)
    groups = reference.load(folder / MODEL)["param_shapes"]
    for rank, path in enumerate(sorted(folder.glob("*optim_states.pt"))):
        with changing(path) as saved:
            state = saved["optimizer_state_dict"]
            for index, names in enumerate(groups):
                entry = state["base_optimizer_state"]["state"][index]
                pieces = {"fp32": state["single_partition_of_fp32_groups"][index]}
                pieces |= {key: entry[key] for key in ("exp_avg", "exp_avg_sq")}
                for key, piece in pieces.items():
                    flat = torch.cat([by_columns(truth[name, key]).flatten() for name in names])
                    own = flat[rank * entry["exp_avg"].numel() :][: piece.numel()]
                    piece[: own.numel()] = own
    update_model_files(folder, zero=ZENFLOW, ds_version="0.18.2")
    return save


def test_older_releases_have_their_flat_buffers_transposed(older, tmp_path):
    assert megatron_ext.verify(older).problems == []
    reference.assert_same(exported(older, tmp_path / "model"), reference.true_model(CASE))

    megatron_ext.reshape(older, tmp_path / "current", dp=3, for_deepspeed="0.20.3")
    assert_true_states(CASE, tmp_path / "current")

    result = megatron_ext.reshape(older, tmp_path / "same", dp=3)
    expected = {key: by_columns(tensor) for key, tensor in reference.true_states(CASE).items()}
    reference.assert_same(saved_states(tmp_path / "same"), expected)
    assert "as ZenFlow has them" in told(result)


def test_selective_updates_stay_in_the_weights(tmp_path):
    save, folder = CASE.copy(tmp_path / "save")
    update_model_files(folder, zero=ZENFLOW, global_steps=1)  # the optimizer counts forward passes, and so is ahead
    with changing(folder / MODEL) as saved:
        weight = saved["module"]["blocks.0.fc1.weight"]
        weight[:, 5] += 0.01
    assert megatron_ext.verify(save).problems == []

    megatron_ext.reshape(save, tmp_path / "out", dp=3, zero_stage=2)
    assert_true_states(CASE, tmp_path / "out")
    assert torch.equal(reference.load(tmp_path / "out/global_step3" / MODEL)["module"]["blocks.0.fc1.weight"], weight)
    with refused("selective updates.*--accept-loss optimizer-state"):
        megatron_ext.to_universal(save, tmp_path / "universal/tag")

"""Narrow stripes are dealt out to many ranks at once, between wide ones and across the edges of loads."""

import pytest
import torch
import torch.nn.functional as F

import megatron_ext
from support import corpus, synthetic

SHAPES = [(5,), (1,), (300, 301), *[(90, 91), (7, 3)] * 60, (400, 500), (11,)]


@pytest.mark.parametrize("dp", [3, 12])
def test_each_rank_gets_its_stripe_of_every_tensor(dp, tmp_path):
    truth = synthetic.stage_2(tmp_path / "save", [SHAPES], 2)
    megatron_ext.reshape(tmp_path / "save", tmp_path / "out", dp=dp, zero_stage=3, fsync=False)
    flat = [truth[f"p{number}", "fp32"].flatten() for number in range(len(SHAPES))]
    by_rank = torch.cat([F.pad(values, (0, -len(values) % dp)).view(dp, -1) for values in flat], dim=1)
    for rank in range(dp):
        path = corpus.tag_folder(tmp_path / "out") / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        (masters,) = torch.load(path, weights_only=False)["optimizer_state_dict"]["fp32_flat_groups"]
        assert torch.equal(masters, by_rank[rank])
    assert megatron_ext.verify(tmp_path / "out").ok

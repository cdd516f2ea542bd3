"""What a job's own code may hand to dcp.save. torch saves it, and loads our result."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict

import megatron_ext
from megatron_ext import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def trained(model, optimizer_class=torch.optim.AdamW, **settings):
    optimizer = optimizer_class([parameter for parameter in model.parameters() if parameter.requires_grad], **settings)
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))


def small_model():
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7), torch.nn.Linear(7, 3))


def loaded(folder):
    dcp_to_torch_save(folder, folder.parent / "whole.pt")
    return torch.load(folder.parent / "whole.pt")


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_large_tensors_are_cut_as_fsdp_cuts_them_and_cross_ranges(tmp_path):
    state = trained(torch.nn.Linear(1001, 7001, dtype=torch.bfloat16))
    dcp.save(state, checkpoint_id=tmp_path / "save")
    megatron_ext.reshape(tmp_path / "save", tmp_path / "out", dp=3, memory=4 << 20)
    result = loaded(tmp_path / "out")
    assert_same([result["model"], result["optimizer"]["state"]], [state["model"], state["optimizer"]["state"]])
    entries = pickle.loads((tmp_path / "out/.metadata").read_bytes()).state_dict_metadata
    assert [chunk.offsets[0] for chunk in entries["model.weight"].chunks] == [0, 2334, 4668]
    assert len(entries["model.bias"].chunks) == 1
    assert megatron_ext.verify(tmp_path / "out").ok


@pytest.mark.parametrize("through", ["dcp", "torch", "deepspeed"])
def test_client_state_comes_back(through, tmp_path):
    state = trained(small_model(), torch.optim.SGD, momentum=0.9)
    state["rng"] = {"cpu": torch.get_rng_state(), "pair": (torch.ones(2), torch.zeros(3)), "empty": torch.ones(0, 4)}
    state["history"] = [{"loss": 1.5}, {"loss": 0.5}]
    dcp.save(state, checkpoint_id=tmp_path / "save")
    megatron_ext.convert(tmp_path / "save", tmp_path / "between", to=through)
    megatron_ext.convert(tmp_path / "between", tmp_path / "out", to="dcp")
    result = loaded(tmp_path / "out")
    for key in ("model", "rng", "history"):
        assert_same(result[key], state[key])
    assert_same(result["optimizer"]["state"], state["optimizer"]["state"])


def test_the_model_is_told_from_its_average_and_both_are_kept(tmp_path):
    state = trained(small_model())
    state["ema"] = small_model().state_dict()
    dcp.save(state, checkpoint_id=tmp_path / "save")
    assert_same(
        torch.from_numpy(megatron_ext.open_checkpoint(tmp_path / "save")["0.weight"]), state["model"]["0.weight"]
    )
    megatron_ext.reshape(tmp_path / "save", tmp_path / "out")
    assert_same(loaded(tmp_path / "out")["ema"], dict(state["ema"]))


def test_a_frozen_copy_that_differs_in_one_value_is_no_tie(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(900, 8), torch.nn.Embedding(900, 8).requires_grad_(False))
    state = trained(model)
    state["model"]["1.weight"].copy_(state["model"]["0.weight"])[450, 3] += 1
    dcp.save(state, checkpoint_id=tmp_path / "save")
    megatron_ext.reshape(tmp_path / "save", tmp_path / "out")
    assert_same(loaded(tmp_path / "out")["model"], state["model"])


def test_an_index_without_paths_is_split_by_its_usual_keys(tmp_path):
    state = trained(small_model())
    dcp.save(state, checkpoint_id=tmp_path / "save")
    index = pickle.loads((tmp_path / "save/.metadata").read_bytes())
    index.planner_data = index.storage_meta = None
    (tmp_path / "save/.metadata").write_bytes(pickle.dumps(index, protocol=3))
    megatron_ext.reshape(tmp_path / "save", tmp_path / "out")
    assert_same(loaded(tmp_path / "out")["optimizer"]["state"], state["optimizer"]["state"])


def test_factored_moments_are_a_loss(tmp_path):
    dcp.save(trained(small_model(), torch.optim.Adafactor), checkpoint_id=tmp_path / "save")
    with pytest.raises(CheckpointError, match=r"col_var, row_var is not a value for each.*optimizer-state"):
        megatron_ext.convert(tmp_path / "save", tmp_path / "out", to="deepspeed")


def test_stage_3_is_refused_where_a_tensor_may_be_frozen_or_a_buffer(tmp_path):
    model = small_model()
    model.register_buffer("scale", torch.rand(4))
    dcp.save(trained(model), checkpoint_id=tmp_path / "save")
    with pytest.raises(CheckpointError, match=r"whether scale is a frozen parameter or a buffer.*unknown-layout"):
        megatron_ext.convert(tmp_path / "save", tmp_path / "out", to="deepspeed")
    megatron_ext.convert(tmp_path / "save", tmp_path / "out", to="deepspeed", zero_stage=2)

"""What a job's own code may hand to dcp.save. torch saves it, and loads our result."""

import functools
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.optim import lr_scheduler

import megatron_ext
from megatron_ext import CheckpointError
from support import corpus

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


def stepped(model):
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter) if parameter.requires_grad else None
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def save_unsharded(folder, model, optimizer_state):
    folder.mkdir()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    torch.save(optimizer_state, folder / "optimizer.pt")


def test_an_optimizer_that_was_saved_by_positions_keeps_its_moments(tmp_path):
    model = small_model()
    state = stepped(model).state_dict()
    dcp.save({"model": model.state_dict(), "optimizer": state}, checkpoint_id=tmp_path / "save")
    (tmp_path / "rules.toml").write_text(f"groups = {[[name for name, _ in model.named_parameters()]]}")
    megatron_ext.convert(tmp_path / "save", tmp_path / "out", to="torch", rules=tmp_path / "rules.toml")
    assert_same(torch.load(tmp_path / "out/optimizer.pt")["state"], state["state"])


@pytest.mark.parametrize("further", [{"averages": {"decay": 0.9}}, {"state": {"k": 3}}, {"state": {99: {"step": 3}}}])
def test_optimizer_state_of_no_parameter_is_a_loss(further, tmp_path):
    model = small_model()
    state = stepped(model).state_dict()
    for key, entries in further.items():
        state.setdefault(key, {}).update(entries)
    save_unsharded(tmp_path / "save", model, state)
    with pytest.raises(CheckpointError, match=r"belongs to none of its parameters.*optimizer-state"):
        megatron_ext.convert(tmp_path / "save", tmp_path / "out", to="dcp")


def test_an_optimizers_file_with_something_else_is_named(tmp_path):
    save_unsharded(tmp_path / "save", small_model(), {"optimizer": {}})
    with pytest.raises(CheckpointError, match=r"optimizer\.pt has no param_groups"):
        megatron_ext.convert(tmp_path / "save", tmp_path / "out", to="dcp")


def warm_up_then_steps(optimizer):
    """The first has a partial, as all of transformers' schedules have."""
    schedulers = [lr_scheduler.LambdaLR(optimizer, functools.partial(max, 1)), lr_scheduler.MultiStepLR(optimizer, [2])]
    return lr_scheduler.SequentialLR(optimizer, schedulers, [1])


@pytest.mark.parametrize("through", ["torch", "deepspeed"])
def test_a_scheduler_leaves_dcp_as_it_was_and_comes_back(through, tmp_path):
    model = small_model()
    scheduler = warm_up_then_steps(stepped(model))
    state = trained(model) | {"scheduler": scheduler}
    dcp.save(state, checkpoint_id=tmp_path / "save")
    megatron_ext.convert(tmp_path / "save", tmp_path / "between", to=through)
    megatron_ext.convert(tmp_path / "between", tmp_path / "torch", to="torch")
    assert torch.load(tmp_path / "torch/scheduler.pt") == scheduler.state_dict()
    megatron_ext.convert(tmp_path / "between", tmp_path / "back", to="dcp")
    dcp.load(state, checkpoint_id=tmp_path / "back")


class WithExtraState(torch.nn.Linear):
    def __init__(self, extra):
        super().__init__(3, 4)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("through", ["dcp", "torch", "deepspeed"])
def test_a_modules_extra_state_stays_in_one_piece(through, tmp_path):
    extra = {"count": 3, "scales": {"forward": torch.rand(2)}, "history": [torch.rand(2), torch.rand(3)]}
    dcp.save(trained(torch.nn.Sequential(WithExtraState(extra), WithExtraState(None))), checkpoint_id=tmp_path / "save")
    options = {"zero_stage": 2} if through == "deepspeed" else {}
    megatron_ext.convert(tmp_path / "save", tmp_path / "between", to=through, **options)
    if through == "dcp":
        state_dict = loaded(tmp_path / "between")["model"]
    elif through == "torch":
        state_dict = torch.load(tmp_path / "between/pytorch_model.bin")
    else:
        (path,) = tmp_path.glob("between/*/*model_states.pt")
        state_dict = torch.load(path, weights_only=False)["module"]
    model = torch.nn.Sequential(WithExtraState(0), WithExtraState(0))
    model.load_state_dict(state_dict)
    assert_same(model[0].extra, extra)
    assert model[1].extra is None


def test_without_an_optimizer_the_model_is_told_by_its_key_from_a_larger_one(tmp_path):
    state = {"model": small_model().state_dict(), "teacher": torch.nn.Linear(30, 30).state_dict()}
    dcp.save(state, checkpoint_id=tmp_path / "save")
    assert set(megatron_ext.open_checkpoint(tmp_path / "save")) == set(state["model"])


def test_client_state_under_the_models_key_is_refused(tmp_path):
    model = small_model()
    save_unsharded(tmp_path / "save", model, stepped(model).state_dict())
    torch.save({"model": "small"}, tmp_path / "save/client_state.pt")
    with pytest.raises(CheckpointError, match=r"client state has 'model' too.*--model-key"):
        megatron_ext.convert(tmp_path / "save", tmp_path / "out", to="dcp")


def test_the_job_is_told_what_to_do_about_frozen_parameters(tmp_path):
    model = small_model()
    model[0].requires_grad_(False)
    save_unsharded(tmp_path / "save", model, stepped(model).state_dict())
    for to in ("dcp", "deepspeed"):
        assert "taken to mean frozen" in str(megatron_ext.convert(tmp_path / "save", tmp_path / to, to=to).notes)
    assert "require a gradient" in str(megatron_ext.convert(tmp_path / "deepspeed", tmp_path / "out", to="torch").notes)


def test_fabric_gets_its_own_keys(tmp_path):
    from lightning.fabric import Fabric

    state = trained(small_model())
    dcp.save({"model": state["model"], "adam": state["optimizer"]}, checkpoint_id=tmp_path / "save")
    torch.save({"iteration": 1}, tmp_path / "save/meta.pt")
    result = megatron_ext.convert(tmp_path / "save", tmp_path / "out", to="torch")
    assert "fabric.load" in str(result.launch)
    model = small_model()
    job = {"model": model, "adam": torch.optim.AdamW(model.parameters()), "iteration": 0}
    Fabric(accelerator="cpu").load(tmp_path / "out/last.ckpt", job)
    assert job["iteration"] == 1
    assert_same(get_state_dict(model, job["adam"])[1]["state"], state["optimizer"]["state"])

    megatron_ext.convert(tmp_path / "out/last.ckpt", tmp_path / "back", to="dcp")
    assert_same(loaded(tmp_path / "back")["adam"]["state"], state["optimizer"]["state"])


def test_a_save_from_before_the_first_step_gets_adams_state_and_no_other(tmp_path):
    model = small_model()
    save_unsharded(tmp_path / "adam", model, torch.optim.AdamW(model.parameters(), amsgrad=True).state_dict())
    megatron_ext.convert(tmp_path / "adam", tmp_path / "out", to="dcp")
    job = trained(small_model(), amsgrad=True)
    dcp.load(job, checkpoint_id=tmp_path / "out")
    assert not job["optimizer"]["state"]["0.weight"]["max_exp_avg_sq"].any()

    save_unsharded(tmp_path / "nadam", model, torch.optim.NAdam(model.parameters()).state_dict())
    with pytest.raises(CheckpointError, match="after its first update"):
        megatron_ext.convert(tmp_path / "nadam", tmp_path / "refused", to="dcp")


@pytest.mark.parametrize(("name", "to"), [("compiled-layers-z2", "dcp"), ("hf-mixtral-full", "hf"), ("fp16", "dcp")])
def test_diff_finds_a_conversion_the_same(name, to, tmp_path):
    sources = {name: folder / "checkpoint" for name, folder in corpus.folders("cases").items()}
    source = (sources | {"fp16": corpus.STAGE_2.path}).get(name) or pytest.skip("needs the corpus")
    megatron_ext.convert(source, tmp_path / "out", to=to)
    assert megatron_ext.diff(source, tmp_path / "out").differences == []

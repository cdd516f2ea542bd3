"""A model of which torch.compile has wrapped single layers, the whole, or both."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import megatron_ext
from support import reference
from support.variants import exported

SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 11}


class Compiled(torch.nn.Module):
    """Names its tensors as torch.compile's wrapper does, which takes seconds to import."""

    def __init__(self, module):
        super().__init__()
        self._orig_mod = module


@pytest.fixture(params=["layers", "layers and whole"])
def model(request, tmp_path):
    """It is also saved as it was before, in the folder 'base'."""
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    model.save_pretrained(tmp_path / "base")
    model.model.layers = torch.nn.ModuleList(map(Compiled, model.model.layers))
    return Compiled(model) if "whole" in request.param else model


def save(module, folder, **keys):
    folder.mkdir()
    state = {"module": module, "dp_world_size": 1, "mp_world_size": 1, "ds_version": "0.20.3", **keys}
    torch.save(state, folder / "mp_rank_00_model_states.pt")
    return folder


def test_the_wrapper_can_be_stripped_and_is_no_difference(model, tmp_path):
    run = save(model.state_dict(), tmp_path / "run")
    base = load_file(tmp_path / "base/model.safetensors")
    reference.assert_same(exported(run, tmp_path / "own"), model.state_dict())
    reference.assert_same(exported(run, tmp_path / "stripped", strip_prefix="_orig_mod."), base)
    reference.assert_same(exported(run, tmp_path / "hf", format="hf", config=tmp_path / "base"), base)
    comparison = megatron_ext.diff(run, tmp_path / "base")
    assert comparison.differences == [] and comparison.compared == len(base)


def test_frozen_weights_inside_the_wrapper_come_from_the_base(model, tmp_path):
    module = model.state_dict()
    for name in [name for name in module if "mlp" in name or "embed" in name]:
        del module[name]
    excluded = {"ds_config": {"zero_optimization": {"stage": 2}}, "frozen_param_shapes": None}
    run = save(module, tmp_path / "run", **excluded)
    reference.assert_same(exported(run, tmp_path / "out", base=tmp_path / "base"), model.state_dict())

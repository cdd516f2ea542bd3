"""A family is declared in one place, and may have tensors that no other family has."""

import pkgutil
from dataclasses import replace

import pytest
import torch
import transformers

import megatron_ext
from megatron_ext import CheckpointError
from megatron_ext.commands import arguments, writing
from megatron_ext.core.checkpoint import Location
from megatron_ext.formats import registry
from megatron_ext.formats.protocol import Hints
from megatron_ext.models import families, module_order, roles
from megatron_ext.models.registry import FAMILIES
from megatron_ext.options import ExportOptions
from support import models, reference


@pytest.fixture
def qwen3(tmp_path):
    """Saved in the folder 'model'. Its heads are of a width that no other size of the model has."""
    torch.manual_seed(0)
    config = transformers.Qwen3Config(vocab_size=models.TOKENS, head_dim=6, **models.SETTINGS["llama"])
    model = transformers.Qwen3ForCausalLM(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(tmp_path / "model")
    return model


def read_by_role(folder):
    hugging_face = registry.named(registry.HUGGING_FACE)
    return hugging_face.by_role(hugging_face.read(folder, Location(folder), Hints()))


def write_folder(checkpoint, folder, **options):
    target = writing.begin(folder, arguments.with_defaults(options, ExportOptions))
    writing.run(writing.lay_out(registry.named(registry.HUGGING_FACE), [checkpoint], target), target, "export")


def test_every_file_of_a_family_is_registered():
    files = {module.name for module in pkgutil.iter_modules(families.__path__)}
    assert files == set(FAMILIES) == {family.model_type for family in FAMILIES.values()}


@pytest.mark.parametrize("config_is_kept", [True, False])
def test_a_family_with_further_tensors_goes_to_roles_and_back(config_is_kept, qwen3, tmp_path):
    checkpoint = read_by_role(tmp_path / "model")
    assert checkpoint.parameters[roles.KEY_NORM.weight_name(3)].placement.shape == (6,)
    assert list(checkpoint.parameters[roles.QKV.weight_name(3)].placement.parts) == ["q", "k", "v"]
    if not config_is_kept:  # the family must then be chosen by the tensors, since Llama fits all settings
        (tmp_path / "model/config.json").unlink()
        checkpoint = replace(checkpoint, files=())
    write_folder(checkpoint, tmp_path / "back")
    back = models.from_pretrained(tmp_path / "back")
    assert type(back) is transformers.Qwen3ForCausalLM
    assert reference.same(models.logits(back), models.logits(qwen3))


@pytest.mark.usefixtures("qwen3")
def test_further_tensors_are_not_dropped_for_another_familys_config(tmp_path):
    models.tiny("llama", head_dim=6).config.save_pretrained(tmp_path / "llama")
    with pytest.raises(CheckpointError, match=r"describes another model: .* qk_norm = True"):
        write_folder(read_by_role(tmp_path / "model"), tmp_path / "back", config=tmp_path / "llama")


@pytest.mark.usefixtures("qwen3")
def test_a_trainer_refuses_a_role_that_it_has_no_name_for(tmp_path):
    with pytest.raises(CheckpointError, match=r"cannot express .*q_layernorm.*--trainer megatron-core"):
        megatron_ext.import_model(tmp_path / "model", tmp_path / "out", zero_stage=1)


@pytest.mark.parametrize("model_type", [name for name, family in FAMILIES.items() if family.rows_are_in_module_order])
def test_the_rows_are_in_the_order_of_the_models_parameters(model_type):
    sizes = {"num_hidden_layers": 11, "hidden_size": 16, "num_attention_heads": 4, "vocab_size": 8, "pad_token_id": 0}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **sizes))
    names = [name for name, _ in model.named_parameters()]
    assert module_order.of_family(FAMILIES[model_type], sorted(names)) == names

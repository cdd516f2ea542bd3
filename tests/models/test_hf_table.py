"""Our table of transformers' models, held against transformers itself."""

import json
import re

import numpy as np
import pytest
import transformers
from transformers import conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from megatron_ext import CheckpointError
from megatron_ext.core.tensors import Zeros
from megatron_ext.models import hf_disk_names, hf_sizes, hf_table, hf_ties, hf_versions
from support import architectures, record_transformers, transformers4

MAPPING = conversion_mapping._build_checkpoint_conversion_mapping()
# Their tensors are interleaved, permuted, transposed or cut unevenly on the way to disk.
REFUSED = re.compile(
    "BailingHybrid|Ergo|Ernie4_5_VL|Glm5Next|GradiumPhonon|Inkling|Kimi_K25|KimiLinear|LaraMini|MiniMaxM3|MistralLarge4"
    "|Molmo[23]|OlmoHybrid|Ovis2_5|Step3p7"
)


def test_the_table_has_every_rule_and_every_type():
    table = hf_table.facts()
    assert table["rules_of"].keys() == MAPPING.keys(), "see CONTRIBUTING.md on recording the table"
    for key, transforms in MAPPING.items():
        recorded = [table["rules"][number] for number in table["rules_of"][key]]
        assert recorded == [record_transformers.rule(transform) for transform in transforms], key
    assert set(record_transformers.KINDS[hf_table.BASE]) <= table["types"].keys()


def shapes(tensors):
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def stand_ins(tensors):
    return {name: Zeros(tuple(tensor.shape), np.dtype("float32")) for name, tensor in tensors.items()}


def mistakes(model):
    """In what we differ from transformers. It saves a model that was never loaded without CLIP's levels."""
    config = json.loads(model.config.to_json_string(use_diff=False)) | {"architectures": [type(model).__name__]}
    state = model.state_dict()
    parts = hf_table.parts(config)

    def exported(tensors, with_levels=False):
        return hf_disk_names.on_disk(hf_disk_names.renamed(stand_ins(tensors), parts), config, parts, with_levels)

    try:
        written = exported(state)
    except CheckpointError as error:
        return [] if REFUSED.match(type(model).__name__) and "which is not supported" in str(error) else [str(error)]
    saved = revert_weight_conversion(model, state)
    pairs = {
        "saved": (written, saved),
        "saved again": (exported(saved), saved),
        "loaded": (hf_disk_names.in_memory(exported(state, with_levels=True), config), state),
        "loaded again": (hf_disk_names.in_memory(stand_ins(state), config), state),
    }
    found = []
    for what, (ours, theirs) in pairs.items():
        if differing := shapes(ours).items() ^ shapes(theirs).items():
            found.append(f"{what}: {sorted(differing)[:2]}")
    ties = hf_ties.resolved(model.get_expanded_tied_weights_keys(all_submodels=True))
    if not hf_ties.always_shares(parts[0]) and hf_ties.ties(config, state) != ties:
        found.append(f"ties: {sorted(hf_ties.ties(config, state).items() ^ ties.items())[:2]}")
    return found + [str(misfit.size) for misfit in hf_sizes.misfits(parts, shapes(state))]


@pytest.mark.parametrize(
    "name",
    [
        "MixtralForCausalLM",
        "GPTNeoXForCausalLM",
        "ViTForImageClassification",
        "LlavaForConditionalGeneration",
        "Qwen2VLForConditionalGeneration",
        "BertForMaskedLM",
    ],
)
def test_names_shapes_and_ties_are_transformers_own(name):
    assert not mistakes(architectures.built(getattr(transformers, name)))


def remapped_classes():
    """Each class that has rules of its own. For each type that has rules or holds other models, one with a head."""
    names = {key for key in MAPPING if hf_table.class_named(key)}
    for model_type, known in hf_table.facts()["types"].items():
        holds_others = model_type in transformers.CONFIG_MAPPING and transformers.CONFIG_MAPPING[model_type].sub_configs
        if known["classes"] and (model_type in MAPPING or holds_others or names & known["classes"].keys()):
            names.add(min(known["classes"], key=lambda name: ("For" not in name, name != known.get(hf_table.BASE))))
    return [getattr(transformers, name) for name in sorted(names) if name in dir(transformers)]


@pytest.mark.slow
def test_every_architecture_is_saved_as_transformers_does_or_refused():
    found = {}
    for model_class in remapped_classes():
        if hf_table.class_named(model_class.__name__).modules and (model := architectures.built(model_class)):
            found[model_class.__name__] = mistakes(model)
    assert len(found) > 350
    wrong = [f"{name}: {mistake}" for name in found for mistake in found[name]]
    assert not wrong, "\n".join(wrong)


def with_other_rotary_settings(config):
    for _, part in architectures.nested_configs(config):
        rotary = getattr(part, "rope_parameters", None) or {}
        if rotary.get("rope_type") == "axial":
            continue
        for settings in [rotary] if "rope_theta" in rotary else filter(None, rotary.values()):
            settings["rope_theta"] *= 3
            if "partial_rotary_factor" in settings:
                settings["partial_rotary_factor"] /= 2
    return config


READ_IN_4 = """
import json, sys, transformers
read = {}
for model_type, settings in json.load(open(sys.argv[1])).items():
    try:
        read[model_type] = transformers.CONFIG_MAPPING[model_type].from_dict(settings).to_dict()
    except Exception:  # which the user would see
        continue
json.dump(read, open(sys.argv[1], "w"), default=str)
"""


def read_in_5(config_class, settings, folder):
    (folder / "config.json").write_text(json.dumps(settings))
    return config_class.from_json_file(folder / "config.json").to_dict()


def rotary_numbers(settings):
    """The bases and fractions that a config of version 5 has, at its own level."""
    rotary = settings.get("rope_parameters") or {}
    if rotary.get("rope_type") == "axial":
        return set()
    by_layer = [rotary] if "rope_theta" in rotary else filter(None, rotary.values())
    return {each[key] for each in by_layer for key in ("rope_theta", "partial_rotary_factor") if key in each}


@pytest.mark.slow
def test_every_config_is_read_alike_by_both_versions(tmp_path):
    written = {}
    for model_type, known in hf_table.facts()["types"].items():
        if not known.get("in_4") or model_type not in transformers.CONFIG_MAPPING:
            continue
        try:
            config = with_other_rotary_settings(transformers.AutoConfig.for_model(model_type))
        except (ValueError, ImportError, OSError, TypeError):  # it has no default config
            continue
        saved = json.loads(config.to_json_string())
        ours = hf_versions.for_both_versions(saved)
        if ours == saved:
            continue
        written[model_type] = ours
        before, after = (read_in_5(type(config), each, tmp_path) for each in (saved, ours))
        for old, new in zip(hf_versions.nested(before), hf_versions.nested(after)):
            changed = [key for key in old if new[key] != old[key] and not key.endswith("_config")]
            assert not set(changed) - {"encoder", "decoder"}, model_type

    path = tmp_path / "configs.json"
    path.write_text(json.dumps(written))
    transformers4.python("-c", READ_IN_4, path)
    read = json.loads(path.read_text())
    assert len(read) > 100
    for model_type, config in read.items():
        for settings in hf_versions.nested(config):
            older = {key: value for key, value in settings.items() if re.search("theta|rotary_|base_freq", key)}
            older.pop("rope_parameters", None)
            if numbers := rotary_numbers(settings):
                stated = {value for value in older.values() if isinstance(value, float | int)}
                assert numbers <= stated, (model_type, older)
    assert read["qwen3_moe"]["num_experts"] == written["qwen3_moe"]["num_local_experts"]

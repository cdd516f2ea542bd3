"""The cases with experts or with numbered entries, read and edited. The tests in jobs/ resume such saves."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import megatron_ext
from megatron_ext import CheckpointError
from support import corpus
from support.corpus import Case
from support.damage import changing

CASES = {name: Case(root) for name, root in corpus.folders("cases").items() if not name.startswith("hf-")}
TARGETS = [
    ("autoep-z2", {"dp": 1, "ep": 1}),
    ("autoep-z2", {"dp": 6, "ep": 2, "zero_stage": 3}),
    ("moe-fp32-z0", {"ep": 1}),
    ("moe-group-size-z2", {"ep": 1}),
    ("custom-pipeline-z0", {"pp": 1, "dp": 2}),
    ("custom-pipeline-z0", {"pipeline_parts": [0, 2, 3, 4]}),
    ("empty-parameter-z0", {"dp": 3}),
    ("empty-parameter-z0", {"zero_stage": 3, "accept_loss": "unknown-layout"}),
]


def with_case(*names):
    return pytest.mark.parametrize("case", [CASES[n] for n in names if n in CASES], ids=lambda case: case.name)


def copied(case, tmp_path):
    shutil.copytree(case.path, tmp_path / "save", copy_function=shutil.copyfile)
    folder = tmp_path / "save/global_step3"
    folder.chmod(0o700)
    return folder


@pytest.mark.parametrize(("name", "target"), [row for row in TARGETS if row[0] in CASES])
def test_the_result_has_the_masters_of_the_live_job(name, target, tmp_path):
    case = CASES[name]
    megatron_ext.reshape(case.path, tmp_path / "out", **target)
    assert megatron_ext.verify(tmp_path / "out").problems == []
    assert megatron_ext.diff(case.path, tmp_path / "out").differences == []
    megatron_ext.export(tmp_path / "out", tmp_path / "weights", dtype="float32")
    weights = load_file(tmp_path / "weights/model.safetensors")
    for key, master in case.truth.items():
        if key.endswith("/fp32"):
            assert torch.equal(weights[key.split("/")[1]], master)


@with_case("autoep-z2")
def test_autoeps_records_are_written_as_deepspeed_wrote_them(case, tmp_path):
    megatron_ext.reshape(case.path, tmp_path / "one", ep=1, zero_stage=3)
    megatron_ext.reshape(tmp_path / "one", tmp_path / "back", ep=2, zero_stage=2)
    name = "global_step3/mp_rank_00_model_states.pt"
    saved, written = (torch.load(save / name, weights_only=False) for save in (case.path, tmp_path / "back"))
    for key in ("ds_autoep_layers", "universal_checkpoint_info", "ds_config", "param_shapes", "num_experts"):
        assert written[key] == saved[key]
    assert list(written["module"]) == list(saved["module"])


@with_case("autoep-z2")
def test_a_missing_or_swapped_autoep_expert_is_refused(case, tmp_path):
    folder = copied(case, tmp_path)
    first, second = (folder / f"layer_1_expert_{number}_mp_rank_00_model_states.pt" for number in (2, 3))
    shutil.copyfile(first, second)
    with pytest.raises(CheckpointError, match=r"expert_3.* holds .*w1\.2.* and not .*w1\.3"):
        megatron_ext.inspect(folder)
    second.unlink()
    with pytest.raises(CheckpointError, match=r"layer_1_expert_3.* is missing"):
        megatron_ext.inspect(folder)


@with_case("autoep-z2")
def test_another_placement_of_autoeps_experts_is_refused(case, tmp_path):
    folder = copied(case, tmp_path)
    with changing(folder / "mp_rank_00_model_states.pt") as saved:
        saved["ds_autoep_layers"][0]["expert_placement"]["ranks"][0]["experts"] = [1, 0]
    with pytest.raises(CheckpointError, match="not shared out in equal, consecutive runs"):
        megatron_ext.reshape(folder, tmp_path / "out")


@with_case("autoep-z2")
def test_autoeps_stacks_are_renamed_only_with_their_layer(case, tmp_path):
    megatron_ext.edit(case.path, tmp_path / "out", rename_prefix={"model.": "net."})
    expert = torch.load(tmp_path / "out/global_step3/layer_1_expert_3_mp_rank_00_model_states.pt")
    assert torch.equal(expert["net.layers.1.mlp.experts.w2.3"], case.truth["module/model.layers.1.mlp.experts.w2"][3])
    with pytest.raises(CheckpointError, match=r"AutoEP loads .* together"):
        megatron_ext.edit(case.path, tmp_path / "no", drop=r".*experts\.w3")


@with_case("moe-fp32-z0")
def test_the_rules_may_list_the_experts_as_one_rank_has_them(case, tmp_path):
    names = [key.split("/")[1] for key in case.truth if key.endswith("/fp32")]
    gates = [f"blocks.{block}.mlp.deepspeed_moe.gate.wg.weight" for block in (0, 1)]
    norms = [f"blocks.{block}.norm.{key}" for block in (0, 1) for key in ("weight", "bias")]
    local = sorted(name for name in names if "deepspeed_experts.0." in name or "deepspeed_experts.1." in name)
    experts = [[name for name in local if name.endswith(key)] for key in ("weight", "bias")]
    (tmp_path / "rules.toml").write_text(f"groups = {[['embed.weight', *gates, 'lm_head.weight'], norms, *experts]}")
    megatron_ext.reshape(case.path, tmp_path / "out", zero_stage=2, rules=tmp_path / "rules.toml")
    assert megatron_ext.diff(case.path, tmp_path / "out").differences == []

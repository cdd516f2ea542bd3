"""Offline edits, read back with torch.load."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import megatron_ext
from megatron_ext import CheckpointError
from support import command, corpus, reference
from support.reference import assert_same

FC1 = "blocks.0.fc1.weight"
EVERY_STAGE = corpus.each(
    lambda case: case.name.startswith("zero") and "0.20.3" in case.name and "exclude" not in case.name
)


def states(case, save, tp=1):
    return reference.merged(case, reference.zero_shards(corpus.tag_folder(save), tp))


def exported(save):
    megatron_ext.export(save, save.with_name("exported"))
    return load_file(save.with_name("exported") / "model.safetensors")


@EVERY_STAGE
def test_trainable_frozen_tied_and_buffer_values_are_replaced(case, tmp_path):
    model = reference.true_model(case)
    new = {
        name: torch.randn(model[name].shape).bfloat16().float()
        for name in (FC1, "frozen_head.1.bias", "gate.table", "lm_head.weight")
    }
    new = {name: (tensor * 16).round() / 16 for name, tensor in new.items()}  # exact in every precision
    torch.save(new, tmp_path / "new.pt")
    megatron_ext.edit(case.path, tmp_path / "out", replace=tmp_path / "new.pt", dp=4)
    assert megatron_ext.verify(tmp_path / "out").problems == []
    assert_same(exported(tmp_path / "out"), model | new | {"embed.weight": new["lm_head.weight"]})


def test_an_edit_and_a_reshape_take_one_pass(tmp_path):
    case, name = corpus.BLOCKED, "3.self_attention.query_key_value.weight"
    expected = reference.true_states(case)
    expected[name, "fp32"] = new = torch.randn(expected[name, "fp32"].shape)
    expected |= {(name, state): torch.zeros_like(new) for state in ("exp_avg", "exp_avg_sq")}
    save_file({name: new}, tmp_path / "new.safetensors")
    edits = ("--replace", tmp_path / "new.safetensors", "--reset-moments-of", name)
    command.cli("edit", case.path, tmp_path / "out", *edits, "--tp", 4, "--pp", 1, "--padded-vocab-size", "keep")
    assert_same(states(case, tmp_path / "out", 4), expected)
    shards = reference.weight_shards(corpus.tag_folder(tmp_path / "out"))[name]
    assert reference.same(reference.merge(case, name, "fp32", [shards[rank] for rank in range(4)]), new.bfloat16())


def test_a_function_sees_whole_tensors(tmp_path):
    def prune(name, array):
        array[abs(array) < 0.05] = 0

    case = corpus.LLAMA
    megatron_ext.edit(case.path, tmp_path / "out", function=prune, function_of=r".*mlp.*")
    expected = {
        (name, state): torch.where(t.abs() < 0.05, 0, t) if "mlp" in name and state == "fp32" else t
        for (name, state), t in reference.true_states(case).items()
    }
    assert_same(states(case, tmp_path / "out", 2), expected)
    assert {path.name for path in tmp_path.iterdir()} == {"out"}


@pytest.mark.parametrize("case", [corpus.STAGE_2, corpus.STAGE_3], ids=["stage 2", "stage 3"])
def test_keys_are_renamed_dropped_frozen_and_unfrozen(case, tmp_path):
    command.cli(
        *("edit", case.path, tmp_path / "out", "--rename", "blocks.=body.", "--drop", r"value_head\..*"),
        *("--freeze", r"blocks\.0\..*", "--unfreeze", "frozen_head.1.weight"),
    )
    model = reference.true_model(case)
    expected = {k: t for k, t in reference.true_states(case).items() if not k[0].startswith(("value_head", "blocks.0"))}
    weight = model["frozen_head.1.weight"]
    expected |= {
        ("frozen_head.1.weight", s): weight if s == "fp32" else torch.zeros_like(weight)
        for s in ("fp32", "exp_avg", "exp_avg_sq")
    }
    assert_same(
        states(case, tmp_path / "out"), {(n.replace("blocks.", "body."), s): t for (n, s), t in expected.items()}
    )
    dtype = case.truth[f"module/{FC1}"].dtype
    kept = {
        n: t.to(dtype).float() if n.startswith("blocks.0") else t for n, t in model.items() if "value_head" not in n
    }
    assert_same(exported(tmp_path / "out"), {name.replace("blocks.", "body."): t for name, t in kept.items()})


def test_moments_and_the_step_are_reset(tmp_path):
    command.cli("edit", corpus.BLOOM.path, tmp_path / "out", "--reset-moments", "--reset-step")
    expected = {k: t if k[1] == "fp32" else torch.zeros_like(t) for k, t in reference.true_states(corpus.BLOOM).items()}
    assert_same(states(corpus.BLOOM, tmp_path / "out", 2), expected)
    folder = corpus.tag_folder(tmp_path / "out")
    saved, rank = (
        reference.load(folder / name)
        for name in ("mp_rank_03_model_states.pt", "zero_pp_rank_1_mp_rank_03_optim_states.pt")
    )
    counts = (
        saved["iteration"],
        saved["global_steps"],
        saved["args"].consumed_train_samples,
        saved["lr_scheduler"]["num_steps"],
    )
    assert counts == (0, 0, 0, 0)
    assert {group["step"] for group in rank["optimizer_state_dict"]["base_optimizer_state"]["param_groups"]} == {0}


def test_drifted_replicas_are_averaged_only_when_asked(tmp_path):
    case = corpus.DRIFTED
    message = command.refusal("reshape", case.path, tmp_path / "out", "--tp", 4)
    assert "--replicas" in message and "layernorm" in message
    megatron_ext.reshape(case.path, tmp_path / "kept", dp=3)
    for (name, state), by_rank in reference.zero_shards(corpus.tag_folder(tmp_path / "kept"), 2).items():
        assert all(reference.same(t, case.truth[f"tp{rank}/{name}/{state}"]) for rank, t in by_rank.items())
    command.cli("edit", case.path, tmp_path / "out", "--replicas", "average")
    assert megatron_ext.verify(tmp_path / "out").problems == []
    for (name, state), by_rank in reference.zero_shards(corpus.tag_folder(tmp_path / "out"), 2).items():
        if "norm" in name:
            mean = (case.truth[f"tp0/{name}/{state}"] + case.truth[f"tp1/{name}/{state}"]) / 2
            assert all(reference.same(tensor, mean) for tensor in by_rank.values())


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        ({"replace": {"blocks.9.fc1.weight": torch.zeros(19, 13)}}, "has no blocks.9.fc1.weight"),
        ({"replace": {FC1: torch.zeros(13, 19)}}, r"\[13, 19\].*\[19, 13\]"),
        ({"replace": {FC1: torch.full((19, 13), 1e9)}}, "float16"),
        ({"replace": {"embed.weight": torch.zeros(37, 13), "lm_head.weight": torch.ones(37, 13)}}, "tied"),
        ({"function": lambda name, array: array.reshape(-1)}, "Give it whole"),
        ({"drop": "nothing"}, "nothing"),
        ({"freeze": "("}, "regular expression"),
        ({"freeze": FC1, "unfreeze": FC1}, "both"),
        ({"unfreeze": "gate.table"}, "buffer"),
        ({"rename_prefix": {"blocks.0": "blocks.1"}}, "blocks.1"),
    ],
)
def test_a_wrong_edit_is_refused_and_leaves_nothing(edits, cause, tmp_path):
    with pytest.raises(CheckpointError, match=cause):
        megatron_ext.edit(corpus.STAGE_2.path, tmp_path / "out", **edits)
    assert list(tmp_path.iterdir()) == []

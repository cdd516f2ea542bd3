"""Every real checkpoint against what was read from its running job, bit for bit."""

import zipfile

import pytest
import torch
from safetensors.torch import load_file

import megatron_ext
from support import corpus, reference
from support.reference import assert_same

UNSAVED = {"zero3-bf16-excludefrozen-dp2-ds0.20.3", "zero3-fp16-dp2-ds0.3.16", "zero3-fp16-dp2-ds0.7.2"}
ADAM = {"lr": 0.01, "betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.1, "bias_correction": True}


def lost(case):
    """The frozen weights that the save itself leaves out."""
    return set(case.meta["model"]["frozen"]) if case.name in UNSAVED else set()


def trained(case, states):
    """A universal checkpoint also has an fp32.pt for frozen weights, ties and buffers."""
    names = {name for name, _ in reference.true_states(case)}
    return {key: tensor for key, tensor in states.items() if key[0] in names}


def states_under_zero(case):
    """The truth, with the moments that ZeRO would have had."""
    scale = 256 if case.name.startswith("zero0-fp16") else 1  # which their gradients were divided by, and never had
    factors = {"exp_avg": scale, "exp_avg_sq": scale**2}
    return {key: tensor * factors.get(key[1], 1) for key, tensor in reference.true_states(case).items()}


def accepted(case):
    """These tests take every save to degrees that some cannot keep their batch at, or do not tell their layout."""
    if case.name.startswith("zero0-fp32") or "frozeninopt" in case.name:
        return ["unknown-layout"]
    return ["global-batch"] if case.name.startswith(("hf-trainer", "lightning")) else []


def without_buffers(tensors):
    """The Megatron truths hold only what is trained."""
    return {name: tensor for name, tensor in tensors.items() if not name.endswith("inv_freq")}


@corpus.each()
def test_export_equals_the_truth(case, tmp_path):
    if lost(case):
        with pytest.raises(megatron_ext.CheckpointError, match="never saved") as refusal:
            megatron_ext.export(case.path, tmp_path / "out")
        assert all(name.rpartition(".")[0] in str(refusal.value) for name in lost(case))
    megatron_ext.export(case.path, tmp_path / "out", allow_missing=bool(lost(case)), **case.options)
    expected = {name: tensor for name, tensor in reference.true_model(case).items() if name not in lost(case)}
    assert_same(without_buffers(load_file(tmp_path / "out/model.safetensors")), expected)


@corpus.each()
def test_universal_equals_the_truth_and_converts_back(case, tmp_path):
    degrees = {corpus.MOE.name: {"ep": 1}, corpus.NEOX.name: {"tp": 1}}.get(case.name, {})
    losses = [] if case.is_megatron else ["frozen-weights", *accepted(case)]
    megatron_ext.to_universal(case.path, tmp_path / "universal/tag", accept_loss=losses, **degrees, **case.options)
    assert (tmp_path / "universal/latest_universal").read_text() == "tag"
    states = reference.universal_states(tmp_path / "universal/tag")
    assert_same(trained(case, states), states_under_zero(case))
    model = {name: tensor.float() for (name, state), tensor in states.items() if state == "fp32"}
    assert_same(
        without_buffers(model), {n: t.float() for n, t in reference.true_model(case).items() if n not in lost(case)}
    )
    check_reshape(case, tmp_path / "universal", tmp_path / "back", tp=1, pp=1, dp=2, zero_stage=1)


def check_reshape(case, source, target, **options):
    if case.is_megatron:
        options |= {"padded_vocab_size": "keep"}
    megatron_ext.reshape(source, target, accept_loss=accepted(case), **options, **case.options)
    folder = corpus.tag_folder(target)
    shards = reference.zero_shards(folder, options["tp"])
    assert_same(reference.merged(case, shards), states_under_zero(case))
    if options["zero_stage"] < 3:
        weights = reference.weight_shards(folder)
        for (name, state), by_rank in shards.items():
            for rank, master in by_rank.items() if state == "fp32" else ():
                weight = weights[name.replace("tied_modules.embed", "1")][rank]
                assert reference.same(master.to(weight.dtype), weight), name
    return folder


def targets(case):
    if "moe" in case.name:
        return [{"tp": 1, "dp": 4, "ep": 4}, {"tp": 2, "dp": 3, "ep": 1}, {"tp": 1, "dp": 6, "ep": 2, "zero_stage": 2}]
    if "nopipe" in case.name:
        return [{"tp": 4, "dp": 3}, {"tp": 1, "dp": 5, "zero_stage": 3}]
    if case.is_megatron:
        return [{"tp": 4, "pp": 2, "dp": 3}, {"tp": 1, "pp": 1, "dp": 1}, {"tp": 2, "pp": 1, "dp": 5}]
    return [{"tp": 1, "dp": dp, "zero_stage": stage} for dp, stage in ((1, 1), (5, 2), (12, 3), (1, 3))]


@corpus.each()
def test_reshape_equals_the_truth(case, tmp_path):
    groups = megatron_ext.inspect(case.path).optimizer["groups"]
    for index, target in enumerate(targets(case)):
        target = {"zero_stage": 1, **target}
        if "moe" in case.name:  # the trainer's own files have no param_shapes for the reference to go by
            target["for_deepspeed"] = "current"
        if target["zero_stage"] == 3:
            target["for_deepspeed"] = "current"
            if groups[0]["lr"] is None:  # an elastic save
                target["group_settings"] = [ADAM] * len(groups)
        folder = check_reshape(case, case.path, tmp_path / str(index), **target)
        if not case.is_megatron:
            megatron_ext.export(folder, tmp_path / f"model{index}", allow_missing=bool(lost(case)))
            expected = {name: t for name, t in reference.true_model(case).items() if name not in lost(case)}
            assert_same(load_file(tmp_path / f"model{index}/model.safetensors"), expected)


@corpus.each()
def test_the_lazy_mapping_equals_the_truth(case):
    tensors = megatron_ext.open_checkpoint(case.path, **case.options)
    for (name, state), expected in reference.true_states(case).items():
        assert tensors.shape(name) == expected.shape
        assert tensors.state(state)[name].tobytes() == expected.reshape(-1).view(torch.uint8).numpy().tobytes()


@corpus.each(lambda case: "drift" not in case.name)
def test_verify_and_diff_find_nothing_wrong(case, tmp_path):
    assert megatron_ext.verify(case.path).problems == []
    megatron_ext.reshape(case.path, tmp_path / "out", dp=4, accept_loss=set(accepted(case)) - {"unknown-layout"})
    assert megatron_ext.verify(tmp_path / "out").problems == []
    assert megatron_ext.diff(case.path, tmp_path / "out").differences == []


@corpus.each(lambda case: (case.root / "universal_upstream").exists())
def test_upstreams_universal_is_read(case, tmp_path):
    check_reshape(case, case.root / "universal_upstream", tmp_path / "out", tp=4, pp=2, dp=2, zero_stage=1)


@corpus.each(lambda case: case in (corpus.BLOOM, corpus.DRIFTED, corpus.STAGE_3, corpus.TRAINER))
def test_files_have_right_crcs_and_can_be_mapped(case, tmp_path):
    options = {"replicas": "average"} if case == corpus.DRIFTED else {}
    megatron_ext.reshape(case.path, tmp_path / "native", dp=5, accept_loss=accepted(case), **options)
    megatron_ext.to_universal(case.path, tmp_path / "universal", accept_loss="frozen-weights", **options)
    megatron_ext.export(case.path, tmp_path / "model", format="torch", **options)
    paths = [*tmp_path.rglob("*_states.pt"), *tmp_path.glob("universal/zero/**/*.pt"), *tmp_path.glob("model/*.bin")]
    assert len(paths) > 20
    for path in paths:
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
        assert_same(*(dict(reference.tensors_in(reference.load(path, mmap=mmap))) for mmap in (True, False)))

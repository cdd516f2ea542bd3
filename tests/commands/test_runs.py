"""list, stats and average, on whole runs."""

import dataclasses
import json
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import megatron_ext
from megatron_ext import CheckpointError
from support import command, core, corpus, models, reference, tiny_run
from support.damage import changing, flip_a_bit


@pytest.fixture(scope="module")
def spiked(tmp_path_factory):
    return tiny_run.train(tmp_path_factory.mktemp("spiked"), spike_at=47)


def at_step(case, run, step):
    """A copy of a case's tag folder in the save directory `run`, which `latest` then names."""
    _, tag = case.copy(run.parent / f"copy{step}")
    for path in tag.glob("mp_rank_*_model_states.pt"):
        with changing(path) as saved:
            saved["global_steps"] = step
    run.mkdir(exist_ok=True)
    (run / "latest").write_text(f"global_step{step}")
    return tag.rename(run / f"global_step{step}")


@pytest.fixture
def run(tmp_path):
    """Step 9 is sound, 10 has a flipped bit, 11 lacks a file, and the job was killed as it began to save 12."""
    tags = {step: at_step(corpus.STAGE_2, tmp_path / "run", step) for step in (8, 9, 11, 10)}
    flip_a_bit(next(tags[10].glob("*optim_states.pt")))
    next(tags[11].glob("zero_pp_rank_1*")).unlink()
    (tmp_path / "run/global_step12").mkdir()
    (tmp_path / "run/logs").mkdir()
    return tmp_path / "run"


def test_list_tells_which_are_complete_and_which_is_the_latest(run):
    found = json.loads(command.cli("list", run, "--json").stdout)["checkpoints"]
    states = [(each["step"], each["complete"], each["is_latest"]) for each in found]
    assert states == [(8, True, False), (9, True, False), (10, True, True), (11, False, False), (12, False, False)]
    assert (found[0]["format"], found[0]["topology"]) == ("native", "TP1 PP1 DP3")
    assert found[0]["nbytes"] == sum(map(len, corpus.contents(run / "global_step8").values()))
    assert "zero_pp_rank_1" in found[3]["problem"]
    assert "INCOMPLETE" in command.cli("list", run).stdout


def test_the_last_good_one_passes_verify(run):
    done = command.cli("list", run, "--last-good")
    assert done.stdout == f"{run / 'global_step9'}\n"
    assert done.stderr.count("Passing over") == 3
    for step in (8, 9):
        shutil.rmtree(run / f"global_step{step}")
    assert command.cli("list", run, "--last-good", status=1).stdout == ""


def test_list_takes_every_format(spiked, tmp_path):
    assert [each.step for each in megatron_ext.list_checkpoints(spiked[0].parent).checkpoints] == list(
        range(10, 90, 10)
    )
    for case, name in [(corpus.TRAINER, "checkpoint-3"), (core.MOE, core.ITERATION), (corpus.BLOOM, "global_step3")]:
        (listed,) = megatron_ext.list_checkpoints(case.path).checkpoints
        assert (listed.path, listed.complete) == (str(case.path / name), True)
        assert listed.is_latest == (case is not corpus.TRAINER)
    assert megatron_ext.last_good(core.CORRUPT.path) is None

    save, _ = corpus.TRAINER.copy(tmp_path / "run")
    (save / "checkpoint-3/trainer_state.json").unlink()
    assert "trainer_state.json" in megatron_ext.list_checkpoints(save).checkpoints[0].problem
    assert megatron_ext.last_good(save) is None


def test_stats_gives_what_torch_computes(spiked):
    first, second = megatron_ext.stats(spiked[1::-1]).checkpoints
    assert (first["step"], second["step"]) == (10, 20)
    name = "model.layers.1.mlp.up_proj.weight"
    before, weight = (torch.load(save / "pytorch_model.bin")[name].double() for save in spiked[:2])
    optimizer = torch.load(spiked[1] / "optimizer.pt")
    state = optimizer["state"][optimizer["param_groups"][0]["param_names"].index(name)]
    update = state["exp_avg"] / (1 - 0.9**20) / ((state["exp_avg_sq"] / (1 - 0.95**20)).sqrt() + 1e-8)
    expected = {"weight": weight, "moved": weight - before, "update": update, "exp_avg_sq": state["exp_avg_sq"]}
    for key, values in expected.items():
        figures = second["tensors"][name][key]
        assert (figures["norm"], figures["largest"]) == pytest.approx(
            (float(values.norm()), float(values.abs().max())), rel=1e-5
        )
    in_layer = [tensor for key, tensor in torch.load(spiked[1] / "pytorch_model.bin").items() if ".1." in key]
    layer_norm = torch.cat([tensor.flatten() for tensor in in_layer]).norm()
    assert second["layers"]["model.layers.1"]["weight"]["norm"] == pytest.approx(float(layer_norm), rel=1e-5)


def test_stats_points_at_the_layer_of_a_spike(spiked, tmp_path):
    shown = command.cli("stats", *spiked, "--plot", tmp_path / "run.png").stdout.partition("Standing out:")[2]
    assert shown.count(f"step 50  {tiny_run.SPIKED_LAYER} ") == 8
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    assert megatron_ext.stats(spiked[:4]).standouts == []
    assert {each["layer"] for each in megatron_ext.stats(spiked[4]).standouts[:8]} == {tiny_run.SPIKED_LAYER}


def test_stats_counts_what_is_not_finite_and_names_it_first(spiked, tmp_path):
    shutil.copytree(spiked[5], tmp_path / "save")
    with changing(tmp_path / "save/pytorch_model.bin") as saved:
        saved["model.norm.weight"][:3] = torch.tensor([torch.nan, torch.inf, 100.0])
    found = megatron_ext.stats([*spiked[3:5], tmp_path / "save"])
    assert (found.standouts[0]["tensor"], found.standouts[0]["non_finite"]) == ("model.norm.weight", 2)
    assert found.checkpoints[2]["tensors"]["model.norm.weight"]["weight"]["largest"] == 100
    json.dumps(dataclasses.asdict(found), allow_nan=False)
    found.plot(tmp_path / "run.svg")
    with pytest.raises(CheckpointError, match="ends in"):
        found.plot(tmp_path / "save/optimizer.pt")


def test_stats_follows_a_run_through_a_change_of_trainer(tmp_path):
    megatron_ext.convert(corpus.LLAMA.path, tmp_path / "core", to="megatron-core", tp=1)
    old, new = megatron_ext.stats([corpus.LLAMA.path, tmp_path / "core"]).checkpoints
    assert {states["moved"]["norm"] for states in new["layers"].values()} == {0}
    assert new["layers"]["layers.2"]["update"] == pytest.approx(old["layers"]["layers.2"]["update"])


def test_diff_gives_numbers_for_each_tensor(spiked):
    found = json.loads(command.cli("diff", *spiked[:2], "--json", "--weights-only", status=1).stdout)["tensors"]
    a, b = (torch.load(save / "pytorch_model.bin") for save in spiked[:2])
    assert {each["name"] for each in found} == set(a)
    for each in found:
        gap = a[each["name"]].double() - b[each["name"]].double()
        assert (each["elements"], each["differing"]) == (gap.numel(), gap.count_nonzero())
        assert (each["largest"], each["norm"]) == pytest.approx((float(gap.abs().max()), float(gap.norm())))


def mean_of(models, weights):
    total = sum(weights)
    return {name: sum(m[name].double() * (w / total) for m, w in zip(models, weights)).float() for name in models[0]}


@pytest.mark.parametrize("weights", [None, "1,0,3"])
def test_an_average_loads_in_transformers(weights, spiked, tmp_path):
    command.cli("average", *spiked[-3:], tmp_path / "out", "--format", "hf", *["--weights", weights] * bool(weights))
    expected = mean_of(
        [torch.load(save / "pytorch_model.bin") for save in spiked[-3:]], (1, 0, 3) if weights else (1, 1, 1)
    )
    reference.assert_same(models.from_pretrained(tmp_path / "out").state_dict(), expected)


def test_sources_of_any_topology_and_trainer_make_a_checkpoint_with_the_last_ones_optimizer(tmp_path):
    case = corpus.LLAMA
    megatron_ext.edit(case.path, tmp_path / "a", function=lambda name, array: array * 2, tp=1, pp=4, reset_moments=True)
    megatron_ext.convert(tmp_path / "a", tmp_path / "b", to="megatron-core")
    megatron_ext.average(
        [tmp_path / "a", tmp_path / "b", case.path], tmp_path / "out", weights=[1, 1, 2], keep_optimizer=True
    )
    assert megatron_ext.verify(tmp_path / "out").ok
    found = reference.merged(case, reference.zero_shards(tmp_path / "out/global_step3", tp=2))
    for (name, state), tensor in reference.true_states(case).items():
        expected = (tensor.double() * 1.5).float() if state == "fp32" else tensor
        if state == "fp32" and len(tensor) == 208:  # at TP1 there are 200 rows, and the padding beyond is the last's
            expected[200:] = tensor[200:]
        assert torch.equal(found[name, state], expected), name


def test_16_bit_models_are_added_up_in_more_and_counts_are_the_last_ones(tmp_path):
    for number, value in enumerate([256.0, 1.0, 1.0]):
        save_file(
            {"weight": torch.tensor([value]).bfloat16(), "count": torch.tensor(number)},
            tmp_path / f"{number}.safetensors",
        )
    result = megatron_ext.average(sorted(tmp_path.iterdir()), tmp_path / "out")
    assert "count holds whole numbers" in result.notes[0]
    reference.assert_same(
        load_file(tmp_path / "out/model.safetensors"), {"weight": torch.tensor([86.0]), "count": torch.tensor(2)}
    )


@pytest.mark.parametrize(
    ("changes", "named"),
    [({"num_hidden_layers": 3}, "layers is 3 and 4"), ({"rope_theta": 7}, "rotary_base"), ({"vocab_size": 200}, "200")],
)
def test_different_models_are_refused(changes, named, spiked, tmp_path):
    models.tiny("llama", **changes).save_pretrained(tmp_path / "other")
    with pytest.raises(CheckpointError, match=f"are not one model: .*{named}"):
        megatron_ext.average([tmp_path / "other", spiked[0]], tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"weights": [1]}, "1 numbers for 2"),
        ({"weights": [1, -1]}, "0 or more"),
        ({"weights": [0, 0]}, "above 0"),
        ({"weights": [1, float("nan")]}, "0 or more"),
        ({"keep_optimizer": True, "format": "hf"}, "--format is for a model"),
    ],
)
def test_what_makes_no_average_is_refused(options, named, spiked, tmp_path):
    with pytest.raises(CheckpointError, match=named):
        megatron_ext.average(spiked[:2], tmp_path / "out", **options)


def test_buffers_do_not_grow_with_the_sources(tmp_path):
    save_file({"weight": torch.from_numpy(np.ones((2048, 2048), np.float32))}, tmp_path / "model.safetensors")
    peaks = []
    for count in (2, 16):
        tracemalloc.start()
        megatron_ext.average([tmp_path / "model.safetensors"] * count, tmp_path / f"out{count}", workers=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]

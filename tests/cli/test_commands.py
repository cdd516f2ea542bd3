"""The command line as users meet it: what it prints, and how it refuses."""

import json
import os
import shlex
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import megatron_ext
from support import corpus, reference, synthetic
from support.command import cli, refusal, run, script
from support.damage import changing
from support.reference import assert_same

BLOOM = corpus.BLOOM.path


def test_inspect_tells_what_the_trainer_recorded():
    report, meta = json.loads(cli("inspect", BLOOM, "--json", "--gpus", 12).stdout), corpus.BLOOM.meta
    assert report["topology"] == {"tp": 2, "pp": 2, "dp": 2, "ep": 1}
    assert (report["writer"]["deepspeed"], report["precision"], report["step"]) == ("0.6.0", "float16", 3)
    assert report["sizes"]["parameters"] == sum(t.numel() for t in reference.true_model(corpus.BLOOM).values())
    assert [stage["transformer_layers"] for stage in report["stages"]] == [[0, 1], [2, 3]]
    assert report["valid"]["tp"] == [1, 2, 4, meta["model"]["num_attention_heads"]]
    assert (4, 3, 1) in [(fit["tp"], fit["pp"], fit["dp"]) for fit in report["fits"]]
    assert all(fit["tp"] * fit["pp"] * fit["dp"] == 12 for fit in report["fits"])
    assert "layernorm" in cli("inspect", corpus.tag_folder(corpus.DRIFTED.path)).stdout


def test_the_offline_commands_import_no_training_stack(tmp_path):
    code = "import sys; sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))\n"
    code += "from megatron_ext.cli.main import main; main()"
    barred = (sys.executable, "-c", code, "torch deepspeed transformers megatron apex safetensors mpi4py")
    assert "No differences" in run(*barred, "demo").stdout
    run(*barred, "export", corpus.LLAMA.path, tmp_path / "model", "--format", "hf")
    run(*barred, "import", tmp_path / "model", tmp_path / "out", "--tp", 2)


def test_reshape_prints_flags_and_warns_of_the_batch(tmp_path):
    done = cli("reshape", BLOOM, tmp_path / "two words", "--tp", 4, "--pp", 3, "--dp", 5)
    flags = shlex.split(done.stdout.splitlines()[-1])
    assert flags[:4] == ["--tensor-model-parallel-size", "4", "--pipeline-model-parallel-size", "3"]
    assert flags[-2:] == ["--load", str(tmp_path / "two words")]
    assert "global batch of 12 no longer divides" in done.stderr
    assert "\x1b" not in done.stdout + done.stderr and "\r" not in done.stderr


def test_a_dry_run_tells_what_the_real_one_writes(tmp_path):
    planned = megatron_ext.reshape(BLOOM, tmp_path / "out", tp=4, dry_run=True)
    assert "State per GPU" in cli("reshape", BLOOM, tmp_path / "out", "--tp", 4, "--dry-run").stdout
    assert list(tmp_path.iterdir()) == []
    cli("reshape", BLOOM, tmp_path / "out", "--tp", 4)
    assert planned.files == {name: len(content) for name, content in corpus.contents(tmp_path / "out").items()}


def test_run_state_is_carried_and_new_tp_ranks_get_their_own_dropout(tmp_path):
    megatron_ext.reshape(BLOOM, tmp_path / "out", tp=4, pp=3, dp=1)
    old = reference.load(corpus.tag_folder(BLOOM) / "mp_rank_00_model_states.pt")
    new = [reference.load(path) for path in sorted(tmp_path.glob("out/*/mp_rank_*"))]
    for key in ("iteration", "tokens", "lr_scheduler", "global_steps", "global_samples"):
        assert all(own[key] == old[key] for own in new)
    assert new[0]["random_rng_state"] == old["random_rng_state"]
    assert {own["args"].consumed_train_samples for own in new} == {36}
    streams = [bytes(own["rng_tracker_states"]["model-parallel-rng"].tolist()) for own in new]
    assert all(len(set(streams[first : first + 4])) == 4 for first in (0, 4, 8))


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (("--tp", 3), "Choose 1, 2, 4 or 8"),
        (("--pp", 9), "Choose 1, 2 or 3."),
        (("--dp", 0), "1 or more"),
        (("--dp", 10**6), "limit"),
        (("--ep", 2), "no experts"),
        (("--zero-stage", 3), "Choose 0 or 1"),
        (("--tag", "global_step9"), "global_step3"),
        (("--for-deepspeed", "0.3.0"), "0.6.0"),
        (("--for-deepspeed", "soon"), "current"),
        (("--padded-vocab-size", 100), "--vocab-size"),
        (("--memory", "lots"), "2GiB"),
        (("--replicas", "any"), "average"),
        (("--rules", "absent.toml"), "absent.toml"),
    ],
)
def test_an_impossible_request_is_refused_before_anything_is_written(words, told, tmp_path):
    assert told in refusal("reshape", BLOOM, tmp_path / "out", *words)
    assert list(tmp_path.iterdir()) == []


def test_the_source_and_an_existing_target_are_safe(tmp_path):
    save, folder = corpus.BLOOM.copy(tmp_path / "save")
    (tmp_path / "link").symlink_to(save)
    for target in (save, folder, folder / "inside", tmp_path / "link", tmp_path):
        assert "source" in refusal("reshape", save, target, "--overwrite")
    assert "does not exist" in refusal("inspect", tmp_path / "nothing")
    megatron_ext.reshape(save, tmp_path / "out", dp=3)
    (tmp_path / "out/notes.txt").write_text("mine")
    assert "--overwrite" in refusal("reshape", save, tmp_path / "out")
    megatron_ext.reshape(save, tmp_path / "out", dp=1, overwrite=True)
    assert megatron_ext.verify(tmp_path / "out").ok and megatron_ext.inspect(tmp_path / "out").topology["dp"] == 1
    assert (tmp_path / "out/notes.txt").read_text() == "mine"
    assert corpus.contents(save) == corpus.contents(BLOOM)


def test_diff_sees_through_topology_and_format_and_names_a_change(tmp_path):
    megatron_ext.to_universal(corpus.BLOCKED.path, tmp_path / "tag")
    megatron_ext.reshape(corpus.BLOCKED.path, tmp_path / "out", tp=4, pp=1, padded_vocab_size="keep")
    cli("diff", tmp_path / "tag", tmp_path / "out")
    for path in tmp_path.glob("out/*/mp_rank_*"):
        with changing(path) as saved:
            saved["lr_scheduler"]["num_steps"] += 1
    with changing(tmp_path / "tag/zero/3.mlp.dense_4h_to_h.bias/exp_avg.pt") as saved:
        saved["param"][2] += 1
    found = cli("diff", tmp_path / "tag", tmp_path / "out", status=1).stdout
    assert "lr_scheduler.num_steps" in found and "3.mlp.dense_4h_to_h.bias/exp_avg" in found
    cli("diff", tmp_path / "tag", tmp_path / "out", "--weights-only")


def test_a_folder_of_weights_alone_is_reshaped(tmp_path):
    save, folder = corpus.BLOOM.copy(tmp_path / "save")
    for path in folder.glob("*optim_states.pt"):
        path.unlink()
    result = megatron_ext.reshape(save, tmp_path / "out", tp=4, pp=3)
    assert "--no-load-optim" in result.flags
    old, new = (
        reference.merged(corpus.BLOOM, {(name, "fp32"): own for name, own in reference.weight_shards(tag).items()})
        for tag in (folder, corpus.tag_folder(tmp_path / "out"))
    )
    assert_same(new, old)


def test_the_old_scripts_take_their_old_arguments(tmp_path):
    upstream = (
        "--num_extract_workers",
        2,
        "--num_merge_workers",
        1,
        "--keep_temp_folder",
        "--no_strict",
        "--inject_missing_state",
    )
    script(
        "ds_to_universal", "--input_folder", corpus.tag_folder(BLOOM), "--output_folder", tmp_path / "tag", *upstream
    )
    assert_same(reference.universal_states(tmp_path / "tag"), reference.true_states(corpus.BLOOM))
    script(
        "zero_to_fp32",
        corpus.STAGE_3.path,
        tmp_path / "model",
        "--max_shard_size",
        "2KB",
        "-t",
        corpus.tag_folder(corpus.STAGE_3.path).name,
    )
    index = json.loads((tmp_path / "model/pytorch_model.bin.index.json").read_text())["weight_map"]
    model = {name: torch.load(tmp_path / "model" / file)[name] for name, file in index.items()}
    assert_same(model, reference.true_model(corpus.STAGE_3))


def test_a_checkpoints_own_averaging_patterns_are_honoured(tmp_path):
    _, folder = corpus.DRIFTED.copy(tmp_path / "save")
    for path in folder.glob("mp_rank_*"):
        with changing(path) as saved:
            patterns = [r".*norm\.(weight|bias)", r"\d+\.(weight|bias)", r".*(dense|4h_to_h)\.bias"]
            saved["universal_checkpoint_info"] = {"parameter_to_average_patterns": patterns}
    script("ds_to_universal", "--input", folder, "--output", tmp_path / "tag")
    name, truth = "3.input_layernorm.weight", corpus.DRIFTED.truth
    mean = (truth[f"tp0/{name}/fp32"] + truth[f"tp1/{name}/fp32"]) / 2
    assert reference.same(reference.universal_states(tmp_path / "tag")[name, "fp32"], mean)


def test_export_renames_casts_and_completes_from_a_base(tmp_path):
    case = corpus.CASES["zero3-bf16-excludefrozen-dp2-ds0.20.3"]
    model = reference.true_model(case)
    save_file({name: tensor.clone() for name, tensor in model.items()}, tmp_path / "base.safetensors")
    assert "--base" in refusal("export", case.path, tmp_path / "out")
    cli(
        "export",
        case.path,
        tmp_path / "out",
        "--base",
        tmp_path / "base.safetensors",
        "--dtype",
        "bfloat16",
        "--rename",
        "blocks.=h.",
        "--strip-prefix",
        "gate.",
    )
    expected = {
        n.replace("blocks.", "h.").removeprefix("gate."): t.bfloat16() if t.is_floating_point() else t
        for n, t in model.items()
    }
    assert_same(load_file(tmp_path / "out/model.safetensors"), expected)


def test_a_trainer_or_lightning_folder_is_found_at_any_level(tmp_path):
    for case in (corpus.TRAINER, corpus.CASES["lightning-zero3-bf16-dp2-ds0.20.3"]):
        tag = corpus.tag_folder(case.path)
        assert {megatron_ext.inspect(level).path for level in (case.path, tag.parent, tag)} == {str(tag)}


def test_optimizers_are_discovered_and_those_that_cannot_be_cut_are_named(tmp_path):
    synthetic.stage_2(tmp_path / "save", [[(4, 6)]], 2)
    for change in ({"sum": torch.ones(12)}, {"exp_avg_sq_row": torch.ones(4)}):
        for path in tmp_path.glob("save/*/*optim_states.pt"):
            with changing(path) as saved:
                saved["optimizer_state_dict"]["base_optimizer_state"]["state"][0] = change
        if "sum" in change:
            megatron_ext.reshape(tmp_path / "save", tmp_path / "adagrad", dp=5)
            assert reference.same(
                reference.zero_shards(corpus.tag_folder(tmp_path / "adagrad"), 1)["p0", "sum"][0], torch.ones(4, 6)
            )
    assert "exp_avg_sq_row" in refusal("reshape", tmp_path / "save", tmp_path / "out", "--dp", 3)
    cli("export", tmp_path / "save", tmp_path / "out")


def test_an_autoep_save_with_damaged_records_is_refused(tmp_path):
    save, folder = corpus.STAGE_2.copy(tmp_path / "save")
    with changing(folder / "mp_rank_00_model_states.pt") as saved:
        saved["ds_autoep_layers"] = [{"module_path": "blocks.0"}]
    assert "AutoEP" in refusal("export", save, tmp_path / "out")


@pytest.mark.parametrize("name", ["../../escaped", "/tmp/escaped", "..", "red\x1b[31m$(reboot)"])
def test_names_from_a_checkpoint_stay_inside_and_plain(name, tmp_path):
    synthetic.stage_2(tmp_path / "save", [[(3,)]], 1, [name])
    message = refusal("to-universal", tmp_path / "save", tmp_path / "a/b/tag")
    assert "--rename" in message and "\x1b" not in message
    assert os.listdir(tmp_path) == ["save"]


def test_a_latest_file_cannot_lead_outside(tmp_path):
    save, folder = corpus.STAGE_2.copy(tmp_path / "save")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/latest").write_text(f"../save/{folder.name}")
    done = cli("reshape", tmp_path / "other", tmp_path / "a/out", status=None)
    assert corpus.contents(save) == corpus.contents(corpus.STAGE_2.path)
    assert done.returncode == 2 or os.listdir(tmp_path / "a") == ["out"]


def test_printed_flags_are_safe_to_paste(tmp_path):
    save, folder = corpus.BLOOM.copy(tmp_path / "save")
    method = "type:transformer|embedding|$(touch x)\x1b"
    for path in folder.glob("mp_rank_*"):
        with changing(path) as saved:
            saved["args"].pp_partition_method = method
    line = cli("reshape", save, tmp_path / "out", "--dp", 1).stdout.splitlines()[-1]
    assert "\x1b" not in line and "$(touch x)" in run("sh", "-c", f"echo {line}", cwd=tmp_path).stdout
    assert not (tmp_path / "x").exists()


def test_the_offline_example(tmp_path):
    done = run(sys.executable, corpus.REPOSITORY / "examples/edit_offline.py", corpus.STAGE_3.path, tmp_path / "out")
    assert done.stdout == "The largest weight is now 0.25.\n"


def test_a_running_job_may_move_latest_while_its_save_is_read(tmp_path):
    save, _ = corpus.STAGE_2.copy(tmp_path / "save")

    def move_latest(name, array):
        (save / "latest").write_text("a_later_save")

    assert megatron_ext.edit(save, tmp_path / "out", function=move_latest).written


def test_a_link_to_nothing_in_a_universal_source_is_named(tmp_path):
    megatron_ext.to_universal(BLOOM, tmp_path / "tag")
    (tmp_path / "tag/notes").symlink_to(tmp_path / "absent")
    notes = megatron_ext.reshape(tmp_path / "tag", tmp_path / "out").notes
    assert f"Nothing is taken from these links in the source: {tmp_path / 'tag/notes'}." in notes

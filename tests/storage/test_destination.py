"""DST is the user's: only an earlier result of the same kind is replaced, and what is published is whole."""

import os
import shlex
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import megatron_ext
from megatron_ext import CheckpointError
from megatron_ext.core.losses import LossName
from megatron_ext.engine import staging
from megatron_ext.storage import mounts
from support import corpus, reference
from support.command import COMMAND, cli, refusal, run, script
from support.damage import changing, flip_a_bit
from support.reference import assert_same

PLAIN, TRAINER = corpus.STAGE_2, corpus.TRAINER
TAG = corpus.tag_folder(PLAIN.path).name
OLD_FORMAT = corpus.CASES["zero2-bf16-nozip-dp2-ds0.20.3"]
ANY_LOSS = [name.value for name in LossName]  # these tests are about where a result goes
JOBS = {
    "save": partial(megatron_ext.reshape, PLAIN.path, accept_loss=ANY_LOSS),
    "trainer": partial(megatron_ext.reshape, TRAINER.path),
    "universal": partial(megatron_ext.to_universal, PLAIN.path, accept_loss=ANY_LOSS),
    "weights": partial(megatron_ext.export, PLAIN.path),
    "hf": partial(megatron_ext.export, TRAINER.path, format="hf"),
}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return dict.fromkeys(names, b"mine")


def assert_refused(job, target, named):
    before = corpus.contents(target.parent)
    for dry_run in (True, False):
        with pytest.raises(CheckpointError, match=f"holds .*{named}.*replaces only an earlier"):
            JOBS[job](target, overwrite=True, dry_run=dry_run)
    assert corpus.contents(target.parent) == before


@pytest.mark.parametrize(
    ("job", "names"),
    [
        ("save", ["notes.txt", f"{TAG}/notes.txt", f"{TAG}/eval/scores.pt", "model.safetensors", "other/x.pt"]),
        ("trainer", ["README.md", "global_step3/notes.txt", "model_best.safetensors"]),
        ("universal", ["config.json", "zero/notes.txt", "zero/embed.weight/plot.png"]),
        ("weights", ["config.json", "tokenizer.json", "model.fp16.safetensors"]),
        ("hf", ["README.md", "tokenizer.json", "lora/adapter_model.safetensors"]),
    ],
)
def test_other_files_are_kept(job, names, tmp_path):
    JOBS[job](tmp_path / "out")
    expected = corpus.contents(tmp_path / "out") | put(tmp_path / "out", *names)
    JOBS[job](tmp_path / "out", overwrite=True)
    assert corpus.contents(tmp_path / "out") == expected


@pytest.mark.parametrize(
    ("job", "name"),
    [
        ("hf", "adapter_model.safetensors"),
        ("weights", "adapter_config.json"),
        ("trainer", "adapter_model.safetensors"),
        ("trainer", "model.safetensors"),
        ("save", "latest_universal"),
        ("save", "trainer_state.json"),
        ("save", "mp_rank_00_model_states.pt"),
        ("universal", "zero_pp_rank_0_mp_rank_00_optim_states.pt"),
    ],
)
def test_a_file_that_would_shadow_the_result_is_named(job, name, tmp_path):
    JOBS[job](tmp_path / "out")
    put(tmp_path / "out", name)
    assert_refused(job, tmp_path / "out", name)


@pytest.mark.parametrize(
    ("job", "name", "named"),
    [
        ("hf", "config.json", "config.json"),
        ("weights", "model.safetensors/x", "model.safetensors"),
        ("save", TAG, TAG),
        ("save", "latest", "latest"),
        ("trainer", "rng_state_7.pth", "rng_state_7.pth"),
        ("universal", "zero", "zero"),
    ],
)
def test_a_name_alone_makes_no_earlier_result(job, name, named, tmp_path):
    put(tmp_path / "out", name)
    assert_refused(job, tmp_path / "out", named)


def test_a_result_of_another_kind_is_not_replaced(tmp_path):
    _, tag_folder = PLAIN.copy(tmp_path / "native")
    assert_refused("universal", tag_folder, "mp_rank_00_model_states.pt")
    JOBS["universal"](tmp_path / "universal" / TAG)
    (tmp_path / "universal/latest_universal").unlink()
    assert_refused("save", tmp_path / "universal", f"{TAG}/mp_rank_00_model_states.pt")
    JOBS["trainer"](tmp_path / "trainer")
    put(tmp_path / "trainer", "model.safetensors")
    assert_refused("weights", tmp_path / "trainer", "model.safetensors")


def test_nothing_is_written_through_a_link_in_the_target(tmp_path):
    JOBS["save"](tmp_path / "out")
    (tmp_path / "out" / TAG).rename(tmp_path / "elsewhere")
    (tmp_path / "out" / TAG).symlink_to(tmp_path / "elsewhere")
    assert_refused("save", tmp_path / "out", TAG)


def test_nothing_of_the_earlier_result_stays(tmp_path):
    for job, earlier in (("save", {"dp": 5}), ("weights", {"format": "torch", "max_shard_size": 2000})):
        JOBS[job](tmp_path / job, **earlier)
        JOBS[job](tmp_path / job, overwrite=True)
        JOBS[job](tmp_path / f"fresh {job}")
        assert corpus.contents(tmp_path / job) == corpus.contents(tmp_path / f"fresh {job}")
    megatron_ext.to_universal(TRAINER.path, tmp_path / "universal", accept_loss=ANY_LOSS)
    JOBS["universal"](tmp_path / "universal", overwrite=True)
    JOBS["universal"](tmp_path / "fresh/universal")
    replaced, fresh = (tmp_path / name for name in ("universal", "fresh/universal"))
    assert {p.relative_to(replaced) for p in replaced.rglob("*")} == {p.relative_to(fresh) for p in fresh.rglob("*")}


def test_transformers_loads_the_new_weights_and_not_the_earlier_ones(tmp_path):
    JOBS["hf"](tmp_path / "out", dtype="float16")
    JOBS["hf"](tmp_path / "out", max_shard_size=20_000, overwrite=True)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), reference.true_model(TRAINER))


def test_the_files_of_two_tokenizers_are_not_mixed(tmp_path):
    JOBS["hf"](tmp_path / "out")
    put(tmp_path, "out/tokenizer.json", "new/tokenizer.model")
    with pytest.raises(CheckpointError, match=r"holds tokenizer\.json, which a loader would take"):
        JOBS["hf"](tmp_path / "out", tokenizer=tmp_path / "new", overwrite=True)


def test_latest_universal_moves_only_to_a_later_step_unless_asked(tmp_path):
    marker = tmp_path / "latest_universal"
    JOBS["universal"](tmp_path / "global_step9")
    assert "named 'global_step9'" in JOBS["universal"](tmp_path / "global_step10").notes[-1]
    for name in ("global_step3", "other"):
        with pytest.raises(CheckpointError, match=r"latest_universal names 'global_step10'.*--overwrite"):
            JOBS["universal"](tmp_path / name)
    assert marker.read_text() == "global_step10" and len(os.listdir(tmp_path)) == 3
    JOBS["universal"](tmp_path / "other", overwrite=True)
    assert marker.read_text() == "other"
    shutil.rmtree(tmp_path / "other")
    JOBS["universal"](tmp_path / "next")
    assert marker.read_text() == "next"


def test_zero_to_fp32_replaces_nothing_unasked(tmp_path):
    kept = put(tmp_path / "out", "config.json")
    words, home = (PLAIN.path, "~/out", "--safe_serialization"), {"HOME": tmp_path}
    script("zero_to_fp32", *words, env=home, cwd=tmp_path)
    assert_same(load_file(tmp_path / "out/model.safetensors"), reference.true_model(PLAIN))
    kept |= put(tmp_path / "out", "model.safetensors")
    assert "--overwrite" in script("zero_to_fp32", *words, env=home, cwd=tmp_path, status=2).stderr
    assert corpus.contents(tmp_path / "out") == kept


def test_a_url_is_refused_and_a_home_is_expanded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert "URL" in refusal("export", PLAIN.path, "ftp://host/x", cwd=tmp_path)
    for target, told in (("ftp://b", "URL"), ("me@host:/x", "another host"), ("~nobody-here/x", "home"), ("", "path")):
        with pytest.raises(CheckpointError, match=told):
            JOBS["weights"](target)
    assert os.listdir(tmp_path) == []
    assert JOBS["weights"]("~/x").path == tmp_path / "home/x"
    assert JOBS["weights"]("run:1/x").path == tmp_path / "run:1/x"


@pytest.mark.parametrize("mounted", ["my out", f"my out/{TAG}"])
def test_a_listed_mount_point_is_refused_while_planning(mounted, tmp_path, monkeypatch):
    (tmp_path / mounted).mkdir(parents=True)
    escaped = str(tmp_path / mounted).replace(" ", r"\040")
    (tmp_path / "table").write_text(f"36 35 254:0 /volume {escaped} rw shared:1 - ext4 /dev/vda rw\n")
    monkeypatch.setattr(mounts, "_MOUNT_TABLE", tmp_path / "table")
    with pytest.raises(CheckpointError, match="is a mount point"):
        JOBS["save"](tmp_path / "my out", dry_run=True, overwrite=True)


def test_a_bound_folder_is_refused_and_one_inside_it_is_written(tmp_path):
    private = ("unshare", "--user", "--map-root-user", "--mount")
    put(tmp_path, "volume/x", "out/x")
    bind = ("mount", "--bind", "volume", "out")
    if not shutil.which("unshare") or run(*private, *bind, cwd=tmp_path, status=None).returncode:
        pytest.skip("a folder is bound in a user namespace, which this machine does not allow")
    command = shlex.join([*COMMAND, "reshape", str(PLAIN.path)])
    steps = f"{shlex.join(bind)}; {command} out --overwrite; {command} out/inside"
    assert "is a mount point" in run(*private, "sh", "-c", steps, cwd=tmp_path).stderr
    assert sorted(os.listdir(tmp_path)) == ["out", "volume"] and (tmp_path / "volume/inside/latest").exists()


class Killed(BaseException):
    pass


def stop(monkeypatch, owner, name, target, calls=0, **options):
    """Runs a reshape that ends just before a call of that function, after `calls` that go through."""
    function, allowed = getattr(owner, name), iter(range(calls))

    def stopping(*arguments):
        if next(allowed, None) is None:
            raise Killed
        return function(*arguments)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(owner, name, stopping)
        JOBS["save"](target, **options)


def optimizer_file(data):
    return next(data.glob("*/*rank_1_*optim_states.pt"))


def spoil_header(data):
    with open(optimizer_file(data), "r+b") as file:
        file.write(b"spoilt")


HARM = {
    "bit": lambda data: flip_a_bit(optimizer_file(data)),
    "header": spoil_header,
    "deleted": lambda data: optimizer_file(data).unlink(),
    "added": lambda data: put(data, "stray"),
    "all deleted": shutil.rmtree,
}


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize("exists", [False, True])
def test_staged_files_that_changed_are_written_again(harm, exists, tmp_path, monkeypatch):
    JOBS["save"](tmp_path / "whole")
    if exists:
        JOBS["save"](tmp_path / "out")
        flip_a_bit(optimizer_file(tmp_path / "out"))
    stop(monkeypatch, staging.Staging, "publish", tmp_path / "out", overwrite=exists)
    HARM[harm](tmp_path / ".out.partial/data")
    JOBS["save"](tmp_path / "out", overwrite=exists)
    assert corpus.contents(tmp_path / "out") == corpus.contents(tmp_path / "whole")


def test_a_target_made_after_the_kill_is_not_replaced(tmp_path, monkeypatch):
    stop(monkeypatch, staging.Staging, "publish", tmp_path / "out")
    PLAIN.copy(tmp_path / "out")
    with pytest.raises(CheckpointError, match="exists"):
        JOBS["save"](tmp_path / "out")
    assert corpus.contents(tmp_path / "out") == corpus.contents(PLAIN.path)


@pytest.mark.parametrize("renames", range(11))
def test_a_kill_while_replacing_leaves_no_mix_and_is_continued(renames, tmp_path, monkeypatch):
    JOBS["save"](tmp_path / "whole", dp=2, fsync=False)
    JOBS["save"](tmp_path / "out", dp=5, fsync=False)
    earlier = corpus.contents(tmp_path / "out")
    kept = put(tmp_path / "out", f"{TAG}/notes.txt")
    stop(monkeypatch, os, "rename", tmp_path / "out", renames, dp=2, overwrite=True, fsync=False)
    left = corpus.contents(tmp_path / "out")
    assert "latest" not in left or earlier.items() <= left.items()
    JOBS["save"](tmp_path / "out", dp=2, overwrite=True, fsync=False)
    assert corpus.contents(tmp_path / "out") == corpus.contents(tmp_path / "whole") | kept
    assert sorted(os.listdir(tmp_path)) == ["out", "whole"]


def test_a_source_that_is_replaced_after_its_index_was_read_is_refused(tmp_path):
    save, folder = OLD_FORMAT.copy(tmp_path / "save")

    def save_next_step(name, array):
        for path in folder.glob("*optim_states.pt"):
            saved = reference.load(path)
            saved["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["exp_avg"] += 1
            torch.save(saved, path, _use_new_zipfile_serialization=False)

    with pytest.raises(CheckpointError, match=r"changed while it was read.*optim_states"):
        megatron_ext.edit(save, tmp_path / "out", function=save_next_step, function_of="embed.weight")
    assert os.listdir(tmp_path) == ["save"]
    with changing(folder / "mp_rank_00_model_states.pt"):  # between two commands it may change
        pass
    megatron_ext.reshape(save, tmp_path / "out")


def test_a_linked_folder_is_carried_over_and_a_loop_is_named(tmp_path):
    _, folder = TRAINER.copy(tmp_path / "save")
    put(tmp_path, "assets/deep/template.jinja")
    (folder.parent / "assets").symlink_to(tmp_path / "assets")
    (folder.parent / "run").symlink_to("..")
    assert "checkpoint-3/run" in cli("reshape", folder.parent, tmp_path / "out").stderr
    assert (tmp_path / "out/assets/deep/template.jinja").read_text() == "mine"
    assert not (tmp_path / "out/run").exists()
    with pytest.raises(CheckpointError, match="lies inside the source"):
        megatron_ext.reshape(folder.parent, tmp_path / "assets/out")


def test_the_last_save_is_not_guessed_between_two_lightning_runs(tmp_path):
    save, _ = corpus.CASES["lightning-zero3-bf16-dp2-ds0.20.3"].copy(tmp_path / "save")
    shutil.copytree(save / "last.ckpt", save / "last-v1.ckpt")
    with pytest.raises(CheckpointError, match=r"last-v1\.ckpt, last\.ckpt\. Give one"):
        megatron_ext.inspect(save)


def test_the_newest_of_very_many_saves_is_found(tmp_path):
    save, folder = TRAINER.copy(tmp_path / "save")
    put(save, *(f"checkpoint-{step}/latest" for step in range(1000, 2001)))
    folder.parent.rename(save / "checkpoint-9000")
    assert "checkpoint-9000" in megatron_ext.inspect(save).path

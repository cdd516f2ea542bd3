"""Nothing that we create is more readable than the source."""

import os
import stat
import subprocess

import pytest
import torch
from safetensors.torch import save_file

import megatron_ext
from support import corpus, reference
from support.command import ENVIRONMENT, HALTING, run

PRIVATE, FOR_GROUP, PUBLIC = (0o600, 0o700), (0o640, 0o750), (0o644, 0o755)


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def other_group():
    groups = [12345] if os.geteuid() == 0 else sorted(set(os.getgroups()) - {os.getegid()})
    if not groups:
        pytest.skip("this user is in one group only")
    return groups[0]


def set_modes(root, file_mode, folder_mode, group=-1):
    for path in [*root.rglob("*"), root]:
        os.chown(path, -1, group)
        path.chmod(folder_mode if path.is_dir() else file_mode)


def source(tmp_path, modes=PUBLIC, case=corpus.STAGE_2, group=-1):
    save, _ = case.copy(tmp_path / "home/save")
    set_modes(save, *modes, group)
    return save


def modes_under(root):
    """The one mode of all files, and that of all folders."""
    paths = [root, *root.rglob("*")]
    (file_mode,) = {path.stat().st_mode & 0o777 for path in paths if path.is_file()}
    (folder_mode,) = {path.stat().st_mode & 0o777 for path in paths if path.is_dir()}
    return file_mode, folder_mode


@pytest.mark.parametrize("command", ["reshape", "to_universal", "export", "edit"])
def test_a_private_source_gives_private_output_markers_and_parents(command, tmp_path):
    save = source(tmp_path, PRIVATE, corpus.BLOOM)
    getattr(megatron_ext, command)(save, tmp_path / "new/parents/out", fsync=False)
    assert modes_under(tmp_path / "new") == PRIVATE


def test_an_import_is_as_private_as_its_model(tmp_path):
    megatron_ext.export(corpus.LLAMA.path, tmp_path / "model", format="hf")
    set_modes(tmp_path / "model", *PUBLIC)
    (tmp_path / "model/model.safetensors").chmod(0o600)
    megatron_ext.import_model(tmp_path / "model", tmp_path / "out")
    assert modes_under(tmp_path / "out") == PRIVATE


@pytest.mark.parametrize(
    ("modes", "umask", "expected"),
    [
        (PUBLIC, 0o022, PUBLIC),
        (PUBLIC, 0o077, PRIVATE),
        (PUBLIC, 0o000, PUBLIC),
        ((0o664, 0o775), 0o002, (0o664, 0o775)),
        (FOR_GROUP, 0o022, FOR_GROUP),
        ((0o644, 0o700), 0o022, PRIVATE),
        ((0o644, 0o750), 0o022, FOR_GROUP),
        ((0o644, 0o711), 0o022, PRIVATE),
        ((0o444, 0o555), 0o022, PUBLIC),
        ((0o400, 0o500), 0o022, PRIVATE),
    ],
)
def test_modes_follow_the_source_and_the_umask(modes, umask, expected, tmp_path):
    save = source(tmp_path, modes)
    os.umask(umask)
    megatron_ext.reshape(save, tmp_path / "out", fsync=False)
    assert modes_under(tmp_path / "out") == expected


def test_a_private_folder_above_the_source_counts_unless_it_holds_the_target_too(tmp_path):
    save = source(tmp_path)
    (tmp_path / "home").chmod(0o700)
    (tmp_path / "link").symlink_to(save)
    megatron_ext.reshape(tmp_path / "link", tmp_path / "outside")
    megatron_ext.reshape(save, tmp_path / "home/inside")
    assert (modes_under(tmp_path / "outside"), modes_under(tmp_path / "home/inside")) == (PRIVATE, PUBLIC)


def test_replacements_and_a_base_are_sources_and_rules_are_not(tmp_path):
    case = corpus.CASES["zero3-bf16-excludefrozen-dp2-ds0.20.3"]
    save, model = source(tmp_path, case=case), reference.true_model(case)
    save_file({name: tensor.clone() for name, tensor in model.items()}, tmp_path / "base.safetensors")
    torch.save({"blocks.0.norm.weight": model["blocks.0.norm.weight"].clone()}, tmp_path / "new.pt")
    (tmp_path / "rules.toml").write_text("version = 1\n")
    for name in ("base.safetensors", "new.pt", "rules.toml"):
        (tmp_path / name).chmod(0o600)
    megatron_ext.export(save, tmp_path / "a", base=tmp_path / "base.safetensors")
    megatron_ext.edit(save, tmp_path / "b", replace=tmp_path / "new.pt")
    megatron_ext.reshape(save, tmp_path / "c", rules=tmp_path / "rules.toml")
    assert [modes_under(tmp_path / name) for name in "abc"] == [PRIVATE, PRIVATE, PUBLIC]


def test_only_the_sources_own_group_may_read(other_group, tmp_path):
    save = source(tmp_path, FOR_GROUP, group=other_group)
    megatron_ext.reshape(save, tmp_path / "mine")
    assert modes_under(tmp_path / "mine") == PRIVATE
    for shared, target in (("team", "team/new/out"), ("out", "out")):
        (tmp_path / shared).mkdir()
        set_modes(tmp_path / shared, 0, 0o2750, other_group)
        megatron_ext.reshape(save, tmp_path / target)
        assert modes_under(tmp_path / shared) == FOR_GROUP
        assert {path.stat().st_gid for path in (tmp_path / shared).rglob("*")} == {other_group}
    set_modes(save, *FOR_GROUP, os.getegid())
    megatron_ext.reshape(save, tmp_path / "team/second")
    assert modes_under(tmp_path / "team/second") == PRIVATE


@pytest.mark.parametrize("mode", [0o2770, 0o700])
def test_an_existing_target_stays_the_same_folder(mode, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out").chmod(mode)
    before = (tmp_path / "out").stat()
    megatron_ext.reshape(corpus.STAGE_2.path, tmp_path / "out")
    after = (tmp_path / "out").stat()
    assert (stat.S_IMODE(after.st_mode), after.st_ino) == (mode, before.st_ino)
    assert corpus.tag_folder(tmp_path / "out").stat().st_mode & stat.S_ISGID == mode & stat.S_ISGID


def test_a_killed_run_is_private_and_follows_a_source_that_became_so(tmp_path):
    save = source(tmp_path, case=corpus.BLOOM)
    halt = {"HALT_AT_BYTE": 100_000, "HALT_BY": "SIGKILL"}
    run(*HALTING, "reshape", save, tmp_path / "out", env=halt, status=-9)
    assert (tmp_path / ".out.partial").stat().st_mode & 0o777 == 0o700
    assert modes_under(tmp_path / ".out.partial/journal") == PRIVATE
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob(".out.partial/*") if path.is_file()} == {0o600}
    set_modes(save, *PRIVATE)
    run(*HALTING, "reshape", save, tmp_path / "out")
    assert modes_under(tmp_path / "out") == PRIVATE


def test_ranks_meet_in_private(tmp_path):
    command = [*HALTING, "reshape", str(source(tmp_path, PRIVATE, corpus.BLOOM)), str(tmp_path / "new/out")]
    step = ENVIRONMENT | {"SLURM_JOB_ID": "1", "SLURM_STEP_NUM_TASKS": "2", "HALT_AT_BYTE": "1", "HALT_BY": "wait"}
    ranks = [
        subprocess.Popen([*command, "--workers=1"], env=step | {"SLURM_PROCID": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        assert [b"waiting" in rank.stdout.readline() for rank in ranks] == [True, True]
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    assert list(tmp_path.glob("new/.out.partial/tasks/*.1.lock"))
    assert modes_under(tmp_path / "new") == PRIVATE

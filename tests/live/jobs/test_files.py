"""What a running job's export does to the files that are already there."""

import pytest
from safetensors.torch import load_file

from megatron_ext import CheckpointError, training
from support import corpus, plain
from support.world import job

pytestmark = pytest.mark.mpi


def export_over_an_earlier_model(folder):
    engine = plain.start(2)
    for name in ("model-00001-of-00001.safetensors", "model.safetensors.index.json", "config.json"):
        (folder / name).write_text("earlier")
        (folder / name).chmod(0o600)
    with pytest.raises(CheckpointError, match="pass overwrite=True"):
        training.save_model(engine, folder)
    with pytest.raises(CheckpointError, match="overwrite takes True or False"):
        training.save_model(engine, folder, overwrite="no")
    with pytest.raises(CheckpointError, match="is a URL"):
        training.save_model(engine, "s3://bucket/model")
    path = training.save_model(engine, folder, overwrite=True)
    assert sorted(corpus.contents(folder)) == ["config.json", "model.safetensors"]
    assert load_file(path).keys() == engine.module.state_dict().keys()
    assert path.stat().st_mode & 0o777 == 0o600
    (folder / "adapter_model.safetensors").write_text("mine")
    with pytest.raises(CheckpointError, match=r"holds adapter_model\.safetensors"):
        training.save_model(engine, folder, overwrite=True)


def test_save_model_replaces_only_an_earlier_export(folder):
    job(1, export_over_an_earlier_model, folder)


def save_again(folder):
    engine, save = plain.start(2), folder / "save"
    plain.train(engine, 1)
    (training.save_checkpoint(engine, save, "tag") / "notes.txt").write_text("mine")
    assert (training.save_checkpoint(engine, save, "tag", overwrite=True) / "notes.txt").read_text() == "mine"
    (save / "logs/run").mkdir(parents=True)
    with pytest.raises(CheckpointError, match="no ordinary checkpoint"):
        training.save_checkpoint(engine, save, "logs", overwrite=True)
    save.chmod(0o700)
    training.resave_in_new_format(engine, save, folder / "new")
    assert {path.stat().st_mode & 0o077 for path in (folder / "new", *folder.glob("new/tag/*"))} == {0}


def test_a_save_keeps_other_files_and_a_resave_stays_private(folder):
    job(1, save_again, folder)


def use_rules(folder):
    engine, rules = plain.start(2), folder / "rules.toml"
    rules.write_text("[[rule]]\nmatch = 'fc1'\nsplit = 'column'\n")
    with pytest.raises(CheckpointError, match="whole name matches the rule"):
        training.gather_state_dict(engine, rules=rules)
    with pytest.raises(CheckpointError, match="true or false"):
        training.gather_state_dict(engine, args={"gpt_j_residual": "flase"})


def test_a_job_refuses_an_idle_rule_and_a_mistyped_setting(folder):
    job(1, use_rules, folder)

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

"""Turns the corpus's saves into those of other jobs, and holds results against the recorded truth."""

import pytest
from safetensors.torch import load_file

import megatron_ext
from support import corpus, reference
from support.damage import changing


def update_model_files(folder, zero=None, config=None, **keys):
    """Sets keys of every model file, of its DeepSpeed config and of the zero_optimization in that."""
    for path in folder.glob("*model_states.pt"):
        with changing(path) as saved:
            saved["ds_config"]["zero_optimization"].update(zero or {})
            saved["ds_config"].update(config or {})
            saved.update(keys)


def saved_states(save):
    """{(name, state): tensor} for the masters and moments in a save directory, as torch.load finds them."""
    return {key: by_rank[0] for key, by_rank in reference.zero_shards(corpus.tag_folder(save), 1).items()}


def assert_true_states(case, save):
    reference.assert_same(saved_states(save), reference.true_states(case))


def exported(source, out, **options):
    megatron_ext.export(source, out, **options)
    return load_file(out / "model.safetensors")


def refused(complaint):
    return pytest.raises(megatron_ext.CheckpointError, match=complaint)


def told(result):
    return " ".join([*result.notes, *result.launch])

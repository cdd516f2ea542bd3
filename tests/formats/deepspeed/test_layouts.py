"""A reshaped checkpoint beside what the real trainer writes at that topology."""

import re

import pytest
import torch

import megatron_ext
from support import corpus, reference

LAYOUTS = corpus.folders("layouts")
# They differ between two runs at one topology.
OF_THE_RUN = r".*/(args/.*|.*rng_state.*|ds_config.*|universal_checkpoint_info/.*)"
TOPOLOGY_ARGS = r"/args/(\w+_parallel_size|world_size|rank|padded_vocab_size)"


def described(path):
    """In the file's order."""
    return [
        (key, (leaf.dtype, leaf.shape, leaf.untyped_storage().nbytes()) if isinstance(leaf, torch.Tensor) else leaf)
        for key, leaf in reference.leaves(reference.load(path))
        if not re.fullmatch(OF_THE_RUN, key) or re.fullmatch(TOPOLOGY_ARGS, key)
    ]


@pytest.mark.parametrize("name", LAYOUTS)
def test_files_keys_order_and_padding_are_the_trainers(name, tmp_path):
    model, *degrees = re.fullmatch(r"(.+)-tp(\d+)pp(\d+)dp(\d+)", name).groups()
    source = next(case for case in corpus.CASES.values() if case.name.startswith(f"{model}-tp2pp2"))
    megatron_ext.reshape(source.path, tmp_path / "out", **dict(zip(("tp", "pp", "dp"), map(int, degrees))))
    ours, theirs = corpus.contents(tmp_path / "out"), corpus.contents(LAYOUTS[name])
    assert list(ours) == list(theirs)
    for file in theirs:
        if file.endswith(".pt"):
            assert described(tmp_path / "out" / file) == described(LAYOUTS[name] / file), file
        else:
            assert ours[file] == theirs[file]

"""Each kind of file against each kind of damage. docs/safety.md gives the count of what is caught."""

import os
import random
import re
import shutil
import zipfile

import pytest
import torch

import megatron_ext
from support import corpus, reference
from support.damage import changing

# The save, the file to damage, and another file of its kind.
FILES = {
    "stage 1 layer": (corpus.BLOOM, "layer_04-model_01*", "layer_05-model_01*"),
    "stage 1 TP shard": (corpus.BLOOM, "layer_04-model_01*", "layer_04-model_00*"),
    "stage 1 model": (corpus.BLOOM, "mp_rank_02*", "mp_rank_03*"),
    "stage 1 optimizer": (corpus.BLOOM, "*pp_rank_1_mp_rank_02*", "*pp_rank_0_mp_rank_02*"),
    "unrecorded layer": (corpus.NEOX, "layer_02-model_00*", "layer_03-model_00*"),
    "unrecorded optimizer": (corpus.NEOX, "*pp_rank_1_mp_rank_01*", "*pp_rank_1_mp_rank_00*"),
    "bf16 optimizer": (corpus.LLAMA, "*pp_rank_0_mp_rank_01*", "*pp_rank_0_mp_rank_00*"),
    "stage 2 model": (corpus.STAGE_2, "mp_rank_00*", None),
    "stage 2 optimizer": (corpus.STAGE_2, "*pp_rank_1_*", "*pp_rank_0_*"),
    "stage 3 model": (corpus.STAGE_3, "*pp_rank_1_*model_states*", "*pp_rank_0_*model_states*"),
    "stage 3 optimizer": (corpus.STAGE_3, "*pp_rank_1_*optim_states*", "*pp_rank_0_*optim_states*"),
    "expert": (corpus.MOE, "layer_0_expert_1_*", "layer_0_expert_0_*"),
    "expert optimizer": (corpus.MOE, "*zero_pp_rank_1_*", "*zero_pp_rank_0_*"),
}


def missing(path, other, chance):
    path.unlink()


def truncated(path, other, chance):
    os.truncate(path, chance.randrange(1, path.stat().st_size))


def _entry_span(path, chosen):
    with zipfile.ZipFile(path) as archive:
        content = archive.read(max(filter(chosen, archive.infolist()), key=lambda entry: entry.file_size))
    return path.read_bytes().rindex(content), len(content)


def _flip(path, chance, chosen):
    start, size = _entry_span(path, chosen)
    whole = bytearray(path.read_bytes())
    whole[start + chance.randrange(size)] ^= 1 << chance.randrange(8)
    path.write_bytes(whole)


def bit_in_a_tensor(path, other, chance):
    _flip(path, chance, lambda entry: "/data/" in entry.filename)


def bit_in_the_pickle(path, other, chance):
    _flip(path, chance, lambda entry: entry.filename.endswith("data.pkl"))


def zeroed_block(path, other, chance):
    start, size = _entry_span(path, lambda entry: "/data/" in entry.filename)
    whole = bytearray(path.read_bytes())
    whole[start : start + min(size, 4096)] = bytes(min(size, 4096))
    path.write_bytes(whole)


def doubled(path, other, chance):
    shutil.copyfile(other, path)


def swapped(path, other, chance):
    ours, theirs = path.read_bytes(), other.read_bytes()
    path.write_bytes(theirs)
    other.write_bytes(ours)


def doubled_and_saved_again(path, other, chance):
    torch.save(reference.load(other), path)


def swapped_and_saved_again(path, other, chance):
    ours, theirs = reference.load(path), reference.load(other)
    torch.save(theirs, path)
    torch.save(ours, other)


def _floats(saved, wanted=".*"):
    tensors = [t for key, t in reference.tensors_in(saved) if re.search(wanted, str(key)) and t.is_floating_point()]
    return [tensor for tensor in tensors if tensor.numel() > 1]


def _count_on(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        if key in ("step", "global_steps", "iteration"):
            value[key] = inner + 1
        elif isinstance(inner, (dict, list)):
            _count_on(inner)


def from_the_next_step(path, other, chance):
    with changing(path) as saved:
        _count_on(saved)
        for tensor in _floats(saved, "^(?!.*(frozen|table))"):
            tensor *= 1.02


def _edit_one(path, chance, wanted):
    with changing(path) as saved:
        values = max(_floats(saved, wanted), key=torch.numel).view(-1)
        values[len(values) // 3 + chance.randrange(len(values) // 3)] += 0.5


def one_weight_edited(path, other, chance):
    _edit_one(path, chance, "^(?!.*exp_avg)")


def one_moment_edited(path, other, chance):
    _edit_one(path, chance, "exp_avg_sq")


DAMAGE = (
    *(missing, truncated, bit_in_a_tensor, bit_in_the_pickle, zeroed_block, from_the_next_step),
    *(doubled, swapped, doubled_and_saved_again, swapped_and_saved_again, one_weight_edited, one_moment_edited),
)
NEEDS_ANOTHER = (doubled, swapped, doubled_and_saved_again, swapped_and_saved_again)


def applies(kind, damage):
    if damage is one_moment_edited:
        return "optimizer" in kind
    if damage is one_weight_edited:
        return kind != "stage 1 model"  # a pipeline's has no weights
    return FILES[kind][2] is not None or damage not in NEEDS_ANOTHER


MATRIX = [(kind, damage) for kind in FILES for damage in DAMAGE if applies(kind, damage)]
# A value that was saved once, changed, and saved again with new CRCs leaves nothing to hold it against.
NO_TRACE = {
    *((kind, one_moment_edited) for kind in FILES if "optimizer" in kind),
    *((kind, one_weight_edited) for kind in FILES if "stage 3" in kind),
    *((kind, swapped_and_saved_again) for kind in FILES if "stage 3" in kind),
}


def refuses(command, *paths, **options):
    try:
        command(*paths, **options)
    except megatron_ext.CheckpointError as error:
        assert re.search("Restore|Copy or download it again|[Rr]eplicas .*differ", str(error))
        return True
    return False


@pytest.mark.parametrize("kind", FILES)
def test_all_that_the_bytes_show_is_caught(kind, tmp_path):
    case, *patterns = FILES[kind]
    megatron_ext.export(case.path, tmp_path / "clean")
    loading = {corpus.MOE.name: {"ep": 1}, corpus.NEOX.name: {"tp": 1}}.get(case.name, {})
    for damage in (damage for own, damage in MATRIX if own == kind):
        save, folder = case.copy(tmp_path / damage.__name__ / "save")
        paths = [pattern and next(folder.glob(pattern)) for pattern in patterns]
        damage(*paths, random.Random(f"{kind} {damage.__name__}"))
        verdict, out = megatron_ext.verify(save), save.with_name("out")
        if (kind, damage) in NO_TRACE:
            admitted = {one_moment_edited: "not for edits", one_weight_edited: "was edited"}.get(damage, "swapped")
            assert verdict.ok and any(admitted in note for note in verdict.notes), damage.__name__
            continue
        assert not verdict.ok, damage.__name__
        assert refuses(megatron_ext.reshape, save, out), damage.__name__
        assert refuses(megatron_ext.edit, save, out, reset_moments=".*embed.*"), damage.__name__
        assert refuses(megatron_ext.to_universal, save, out, accept_loss="frozen-weights", **loading), damage.__name__
        assert [path.name for path in save.parent.iterdir()] == ["save"]
        if not refuses(megatron_ext.export, save, out):  # it does not read the moments
            assert corpus.contents(out) == corpus.contents(tmp_path / "clean"), damage.__name__


def test_the_manual_gives_the_count():
    assert f"{len(MATRIX) - len(NO_TRACE)} of {len(MATRIX)}" in (corpus.REPOSITORY / "docs/safety.md").read_text()

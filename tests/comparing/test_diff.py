"""diff says "same" only when it is, and "different" only when it is, in either order."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import megatron_ext
from megatron_ext import CheckpointError
from megatron_ext.core import dtypes
from support import command, corpus, damage, models, reference, synthetic
from support.damage import changing

LIGHTNING = corpus.CASES["lightning-zero3-bf16-dp2-ds0.20.3"]


def differences(a, b, **options):
    there, back = megatron_ext.diff(a, b, **options), megatron_ext.diff(b, a, **options)
    assert len(there.differences) == len(back.differences)
    return "\n".join(there.differences)


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ((1.75, torch.float32), (1, torch.int8), False),
        ((1.75, torch.float32), (1, torch.int32), False),
        ((1 + 2**-10, torch.float16), (1, torch.bfloat16), False),
        ((1 + 2**-20, torch.float32), (1, torch.bfloat16), False),
        ((1 + 2**-40, torch.float64), (1, torch.float32), False),
        ((1.125, torch.float8_e4m3fn), (1, torch.float8_e5m2), False),
        ((257, torch.int64), (1, torch.int8), False),
        ((255, torch.uint8), (-1, torch.int8), False),
        ((2, torch.uint8), (True, torch.bool), False),
        ((1.5, torch.float16), (1.5, torch.bfloat16), True),
        ((1.5, torch.float32), (1.5, torch.float8_e4m3fn), True),
        ((-7, torch.int64), (-7, torch.int8), True),
    ],
)
def test_no_cast_makes_values_equal(a, b, same, tmp_path):
    for name, (value, dtype) in {"a": a, "b": b}.items():
        save_file({"w": torch.tensor([value], dtype=dtype)}, tmp_path / f"{name}.safetensors")
    assert (differences(tmp_path / "a.safetensors", tmp_path / "b.safetensors") == "") == same


def test_a_16_bit_export_is_the_same_only_in_the_dtype_of_the_weights(tmp_path):
    megatron_ext.export(corpus.TRAINER.path, tmp_path / "own", dtype="bfloat16")
    megatron_ext.export(corpus.TRAINER.path, tmp_path / "other", dtype="float16")
    assert differences(corpus.TRAINER.path, tmp_path / "own") == ""
    assert "agree once rounded to float16" in differences(corpus.TRAINER.path, tmp_path / "other")


def test_every_type_with_nan_is_known_for_it():
    for name, dtype in dtypes.BY_NAME.items():
        assert dtypes.can_be_nan(dtype) == (getattr(torch, name).is_floating_point or getattr(torch, name).is_complex)


def test_the_trainers_own_state_is_compared(tmp_path):
    save, tag = corpus.TRAINER.copy(tmp_path / "save")
    change_json(tag.parent / "trainer_state.json", train_batch_size=4, best_model_checkpoint="elsewhere")
    torch.save(reference.load(tag.parent / "scheduler.pt"), tag.parent / "other.pt")
    (tag.parent / "other.pt").rename(tag.parent / "scheduler.pt")
    (tag.parent / "notes.txt").write_text("mine")
    assert differences(corpus.TRAINER.path, save) == ""
    change_json(tag.parent / "trainer_state.json", epoch=0.75)
    with changing(tag.parent / "scheduler.pt") as saved:
        saved["last_epoch"] += 1
    with changing(tag.parent / "rng_state_1.pth") as saved:
        saved["cpu"][9] += 1
    found = differences(corpus.TRAINER.path, save)
    assert "trainer_state.json: epoch: 0.5 against 0.75" in found
    assert "scheduler.pt: last_epoch: 3 against 4" in found and "rng_state_1.pth: cpu" in found
    assert differences(corpus.TRAINER.path, save, weights_only=True) == ""


@pytest.mark.parametrize("name", ["scheduler.pt", "trainer_state.json"])
def test_a_truncated_or_absent_file_of_the_trainers_is_a_difference(name, tmp_path):
    save, tag = corpus.TRAINER.copy(tmp_path / "save")
    path = tag.parent / name
    path.write_bytes(path.read_bytes()[:100])
    assert f"{name}: the files differ, and one cannot be read" in differences(corpus.TRAINER.path, save)
    path.unlink()
    assert f"{name}: only in A" in differences(corpus.TRAINER.path, save)


@pytest.mark.parametrize("case", [corpus.TRAINER, LIGHTNING], ids=["trainer", "lightning"])
def test_another_number_of_ranks_is_no_difference(case, tmp_path):
    for dp in (1, 4):
        megatron_ext.reshape(case.path, tmp_path / f"dp{dp}", dp=dp)
        assert differences(case.path, tmp_path / f"dp{dp}") == ""


def test_client_state_is_compared_on_every_rank(tmp_path):
    save, tag = LIGHTNING.copy(tmp_path / "save")
    megatron_ext.reshape(save, tmp_path / "one", dp=1)
    with changing(tag / "zero_pp_rank_1_mp_rank_00_model_states.pt") as saved:
        saved["loops"]["fit_loop"]["epoch_progress"]["total"]["ready"] += 1
    for other in (LIGHTNING.path, tmp_path / "one"):
        assert "epoch_progress.total.ready: 2 against 1 (stage 0, TP rank 0, DP rank 1)" in differences(save, other)


def test_secrets_are_not_printed(tmp_path):
    for side in "ab":
        _, tag = LIGHTNING.copy(tmp_path / side)
        for path in tag.glob("*model_states.pt"):
            with changing(path) as saved:
                private = f"private-{side}"
                saved["hyper_parameters"] = {
                    **dict.fromkeys(["hf_token", "WANDB_API_KEY", "dbPassword"], private),
                    "credentials": {"user": private},
                    "store": f"https://me:{private}@example.invalid",
                    "max_tokens": ord(side),
                    "tokenizer": f"name-{side}",
                }
    output = command.cli("diff", tmp_path / "a", tmp_path / "b", "--json", status=1).stdout
    assert "private" not in output and "hf_token: (hidden) against (hidden)" in output
    assert "max_tokens: 97 against 98" in output and "name-a" in output


def test_extra_state_counts_and_the_order_of_a_set_does_not(tmp_path):
    for side, (gain, numbers) in {"a": (1, [0, 8]), "b": (2, [8, 0])}.items():
        synthetic.stage_2(tmp_path / side, [[(2,)]], 1)
        with changing(tmp_path / side / "global_step3/mp_rank_00_model_states.pt") as saved:
            saved["module"]["layer._extra_state"] = [gain]
            saved["seen"] = set(numbers)
    assert differences(tmp_path / "a", tmp_path / "b") == "layer._extra_state[0]: 1 against 2"


def test_neox_settings_count_and_its_validation_logits_do_not(tmp_path):
    save, tag = corpus.NEOX.copy(tmp_path / "save")
    for path in tag.glob("mp_rank_*"):
        with changing(path) as saved:
            saved["checkpoint_validation_logits"] = torch.ones(3)
    assert differences(corpus.NEOX.path, save) == ""
    (tag / "configs/z.yml").write_text("rotary_emb_base: 77")
    assert "args.rotary_emb_base" in differences(corpus.NEOX.path, save)


def test_rescaled_moments_are_the_same_moments(tmp_path):
    case = corpus.CASES["zero0-fp16-dp2-ds0.20.3"]
    megatron_ext.reshape(case.path, tmp_path / "out", zero_stage=1, accept_loss="optimizer-state")
    assert differences(case.path, tmp_path / "out") == ""


def test_damage_on_both_sides_is_named(tmp_path):
    save, tag = corpus.STAGE_3.copy(tmp_path / "save")
    path = tag / "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
    damage.flip_a_bit(path)
    shutil.copytree(save, tmp_path / "copy")
    with pytest.raises(CheckpointError, match=f"{path.name} is damaged"):
        megatron_ext.diff(save, tmp_path / "copy")
    assert differences(save, tmp_path / "copy", check_crc=False) == ""

    def read_all(**options):
        tensors = megatron_ext.open_checkpoint(save, **options)
        return [list(tensors.state(state).values()) for state in tensors.states]

    with pytest.raises(CheckpointError, match=f"{path.name} is damaged"):
        read_all()
    assert read_all(check_crc=False)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (corpus.TRAINER, {}),
        (corpus.BLOOM, {}),
        (corpus.BLOOM, {"vocab_size": 203}),
        (corpus.BLOCKED, {}),
        (corpus.LLAMA, {}),
        (corpus.NEOX, {}),
    ],
    ids=["trainer", "bloom", "bloom-cut", "gpt2", "llama", "neox"],
)
def test_an_export_for_transformers_is_the_same_until_a_value_changes(case, options, tmp_path):
    megatron_ext.export(case.path, tmp_path / "out", format="hf", **options)
    assert differences(case.path, tmp_path / "out") == differences(case.path, tmp_path / "out", **options) == ""
    tensors = load_file(tmp_path / "out/model.safetensors")
    name = next(name for name in tensors if name.endswith(("k_proj.weight", "c_attn.weight", "value.weight")))
    tensors[name][1, 2] += 1
    save_file(tensors, tmp_path / "out/model.safetensors")
    assert "1 values differ" in differences(case.path, tmp_path / "out")


def test_a_head_is_missed_only_where_the_config_does_not_tie_it(tmp_path):
    megatron_ext.export(corpus.TRAINER.path, tmp_path / "plain")
    megatron_ext.export(corpus.TRAINER.path, tmp_path / "out", format="hf")
    assert differences(tmp_path / "plain", tmp_path / "out") == ""
    change_json(tmp_path / "out/config.json", tie_word_embeddings=False)
    for source in (corpus.TRAINER.path, tmp_path / "plain"):
        assert differences(source, tmp_path / "out") == "lm_head.weight: only in A"


@pytest.mark.parametrize(("family", "options"), [("qwen2", {"add_zero_biases": True}), ("gpt_neox", {})])
def test_an_import_is_the_same_as_its_model(family, options, tmp_path):
    models.tiny(family, torch.float16).save_pretrained(tmp_path / "model")
    megatron_ext.import_model(tmp_path / "model", tmp_path / "out", tp=2, **options)
    assert differences(tmp_path / "model", tmp_path / "out") == ""


def loss_over_all_rows(model, save):
    """The trainer's loss, whose softmax covers the padding too."""
    shards = reference.weight_shards(corpus.tag_folder(save))["1.word_embeddings.weight"]
    ids = torch.arange(12) * 7
    with torch.no_grad():
        logits = model.transformer(ids[None]).last_hidden_state[0] @ torch.cat([shards[r] for r in sorted(shards)]).T
    return float(torch.nn.functional.cross_entropy(logits[:-1], ids[1:]))


def test_padding_rows_differ_when_they_change_the_loss(tmp_path):
    model = models.tiny("gpt2")
    with torch.no_grad():  # the logits come to lie near -100
        model.transformer.wte.weight[:, 0] = 1
        model.transformer.ln_f.bias[0] = -100
    model.save_pretrained(tmp_path / "model")
    megatron_ext.import_model(tmp_path / "model", tmp_path / "start")
    megatron_ext.reshape(tmp_path / "start", tmp_path / "mean", tp=2)
    megatron_ext.reshape(tmp_path / "start", tmp_path / "zero", tp=2, new_rows="zero")
    losses = {name: loss_over_all_rows(model, tmp_path / name) for name in ("start", "mean", "zero")}
    assert losses["mean"] == pytest.approx(losses["start"], abs=0.01) and losses["zero"] > 50
    for source in ("start", "model"):
        assert differences(tmp_path / source, tmp_path / "mean") == ""
        assert "rows 197 to 197: only in B, and zero rows change" in differences(tmp_path / source, tmp_path / "zero")


def test_untrained_padding_of_another_value_is_a_difference(tmp_path):
    megatron_ext.reshape(corpus.BLOCKED.path, tmp_path / "grown", padded_vocab_size=256)
    name = "tied_modules.embed.word_embeddings.weight"
    rows = megatron_ext.open_checkpoint(tmp_path / "grown")[name]
    rows[240:] = 9
    megatron_ext.edit(tmp_path / "grown", tmp_path / "edited", replace={name: rows})
    assert "neither trained padding nor the mean row" in differences(corpus.BLOCKED.path, tmp_path / "edited")


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (corpus.BLOCKED, {"tp": 4}),
        (corpus.BLOCKED, {"tp": 1}),
        (corpus.LLAMA, {"tp": 1}),
        (corpus.NEOX, {"tp": 4}),
        (corpus.BLOOM, {"padded_vocab_size": 512}),
        (corpus.BLOOM, {"padded_vocab_size": 204, "vocab_size": 203}),
    ],
)
def test_ordinary_growing_and_shrinking_of_the_padding_is_the_same(case, options, tmp_path):
    megatron_ext.reshape(case.path, tmp_path / "out", **options)
    assert differences(case.path, tmp_path / "out") == ""
    assert any("padded to" in note for note in megatron_ext.diff(case.path, tmp_path / "out").notes)


def test_what_cannot_be_matched_up_is_called_neither(tmp_path):
    save, tag = corpus.NEOX.copy(tmp_path / "save")
    megatron_ext.export(save, tmp_path / "out")
    shutil.rmtree(tag / "configs")
    with pytest.raises(CheckpointError, match="cannot be compared across TP degrees"):
        megatron_ext.diff(save, tmp_path / "out")


def test_numpy_arrays_in_a_torch_file_are_used(tmp_path):
    synthetic.stage_2(tmp_path / "save", [[(2, 3), (2, 3), (2, 3), ()]], 1)
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    given = {"p0": torch.ones(2, 3), "p1": np.asfortranarray(array), "p2": array.astype(">f8"), "p3": np.float32(4)}
    torch.save(given, tmp_path / "a.pt")
    megatron_ext.edit(tmp_path / "save", tmp_path / "out", replace=tmp_path / "a.pt")
    weights = reference.load(tmp_path / "out/global_step3/mp_rank_00_model_states.pt")["module"]
    assert {name: weights[name].tolist() for name in given} == {name: value.tolist() for name, value in given.items()}
    torch.save(given | {"p1": array + 1}, tmp_path / "b.pt")
    assert differences(tmp_path / "a.pt", tmp_path / "b.pt") == "p1/weight: 6 values differ, by up to 1"
    torch.save(given | {"p1": np.array(["text"])}, tmp_path / "b.pt")
    with pytest.raises(CheckpointError, match=r"p1 in .* is not a plain array of numbers"):
        megatron_ext.diff(tmp_path / "a.pt", tmp_path / "b.pt")

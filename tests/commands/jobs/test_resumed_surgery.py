"""New tokens and new heads, resumed by real DeepSpeed, the real Trainer and the tensor-parallel trainer."""

import bitsandbytes as bnb
import deepspeed
import peft
import prodigyopt
import pytest
import schedulefree
import torch
import transformers
from torch import nn

import megatron_ext
from megatron_ext import CheckpointError
from support import corpus, live_state, plain, random_jobs, reference
from support.megatron import Trainer, advised_config, flags_of
from support.reference import assert_same
from support.world import job, once

pytestmark = pytest.mark.mpi

OLD, NEW = 37, 42
LIKE_THE_WEIGHT = ("fp32", "z", "p0")
NEW_HEAD = {"weight": torch.linspace(-0.2, 0.2, 5 * 13).view(5, 13), "bias": torch.linspace(-0.1, 0.1, 5)}


def by_token(flat, in_columns):
    return flat.view(-1, OLD).T if in_columns else flat.view(OLD, -1)


def grown(state, names, columns=()):
    """What a job's flat optimizer state must be with the new tokens. `columns` have a column for each."""
    expected = dict(state)
    for (name, key), flat in state.items():
        if name in names and key != "step":
            rows = by_token(flat, name in columns)
            new_row = torch.zeros(rows.shape[1])
            if key in LIKE_THE_WEIGHT:
                new_row = by_token(state[name, "fp32"], name in columns).double().mean(0).float()
            rows = torch.cat([rows, new_row.expand(NEW - OLD, -1)])
            expected[name, key] = (rows.T if name in columns else rows).flatten()
    return expected


def with_new_head(state, tensors):
    expected = dict(state)
    for name, key in state:
        if name in tensors and key != "step":
            flat = tensors[name].flatten()
            expected[name, key] = flat if key in LIKE_THE_WEIGHT else torch.zeros_like(flat)
    return expected


def wider_model(frozen=("frozen_head",)):
    model = plain.Model()
    model.embed, model.lm_head, model.value_head = nn.Embedding(NEW, 13), nn.Linear(13, NEW, False), nn.Linear(13, 5)
    model.embed.weight = model.lm_head.weight
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    return model


def saving(folder, stage, precision, **settings):
    engine = plain.start(stage, precision, **settings)
    plain.train(engine, 3)
    engine.save_checkpoint(folder)
    return live_state.optimizer_state(engine), plain.weights(engine), plain.train(engine, 3)


def resuming(folder, stage, precision, **settings):
    engine = plain.start(stage, precision, seed=1, **{"model": wider_model, **settings})
    engine.load_checkpoint(folder)
    return live_state.optimizer_state(engine), plain.weights(engine), plain.train(engine, 3)


def operated(folder, **options):
    """Adds the tokens and swaps the value head in one pass. Gives the new head."""
    head = {f"value_head.{name}": tensor for name, tensor in NEW_HEAD.items()}
    arrays = {name: tensor.numpy() for name, tensor in head.items()}
    edits = {"add_tokens": NEW - OLD, "replace": arrays, "resize": "value_head"}
    once(megatron_ext.edit, folder / "old", folder / "new", **edits, **options)
    return head


@pytest.mark.parametrize(
    ("stage", "precision", "settings"),
    [
        (0, "fp16", plain.NO_LOSS_SCALE),
        (0, "bf16", {}),
        (0, "fp32", {}),
        (1, "fp32", {}),
        (2, "fp16", {}),
        (3, "bf16", {}),
    ],
    ids=lambda value: "" if isinstance(value, dict) else str(value),
)
def test_deepspeed_resumes_with_new_tokens_and_a_new_head(stage, precision, settings, folder):
    state, weights, losses = job(2, saving, folder / "old", stage, precision, **settings)[0]
    head = operated(folder, dp=3)
    new_state, new_weights, new_losses = job(3, resuming, folder / "new", stage, precision, **settings)[0]

    expected = with_new_head(grown(state, ["embed.weight"]), head)
    dtype = plain.PRECISIONS[precision]
    assert_same(new_state, expected)
    embedding = expected["embed.weight", "fp32"].view(NEW, 13)
    changed = {**head, "embed.weight": embedding, "lm_head.weight": embedding}
    assert_same(new_weights, weights | {name: tensor.to(dtype) for name, tensor in changed.items()})
    assert new_losses == pytest.approx(losses, abs=0.5)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_frozen_embedding_grows(stage, folder):
    frozen = ("frozen_head", "embed")
    state, weights, _ = job(2, saving, folder / "old", stage, "bf16", model=lambda: plain.Model(frozen))[0]
    head = operated(folder)
    new_state, new_weights, _ = job(2, resuming, folder / "new", stage, "bf16", model=lambda: wider_model(frozen))[0]
    assert_same(new_state, with_new_head(state, head))
    old = weights["embed.weight"]
    mean = old.double().mean(0).bfloat16()
    assert reference.same(new_weights["embed.weight"], torch.cat([old, mean.expand(NEW - OLD, -1)]))


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


OPTIMIZERS = {
    "Prodigy": lambda model: prodigyopt.Prodigy(trained(model), lr=1.0, d0=0.001),
    "schedule-free": lambda model: random_jobs.in_train_mode(schedulefree.AdamWScheduleFree(trained(model), lr=0.01)),
    "8-bit": lambda model: bnb.optim.AdamW8bit(trained(model), lr=0.01, min_8bit_size=100),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_other_optimizers_resume(optimizer, folder):
    settings = {"optimizer": OPTIMIZERS[optimizer], "scheduler": False}
    state, _, losses = job(2, saving, folder / "old", 2, "bf16", **settings)[0]
    head = operated(folder, accept_loss="rank-state" if optimizer == "Prodigy" else None)  # its d is each rank's own
    new_state, _, new_losses = job(2, resuming, folder / "new", 2, "bf16", **settings)[0]
    expected = with_new_head(grown(state, ["embed.weight"]), head)
    if optimizer == "8-bit":  # its blocks now begin elsewhere, so the moments are rounded again
        for key in [key for key in expected if key[1] in ("state1", "state2")]:
            found, wanted = new_state.pop(key), expected.pop(key)
            largest = max(values.abs().max() for (_, kind), values in state.items() if kind == key[1])
            assert (found - wanted).abs().max() <= 0.02 * largest and not found[wanted == 0].any()
    assert_same(new_state, expected)
    assert new_losses == pytest.approx(losses, abs=0.5)


def with_muon(folder, model, resumes):
    torch.manual_seed(0)
    module = model()
    muon = {"type": "Muon", "params": {"lr": 0.01, "momentum": 0.9, "torch_adam": True}}
    config = plain.config(2, "bf16", {"reduce_scatter": False}, optimizer=muon)
    module.gate.kernel.requires_grad_(False)  # Muon takes only matrices
    engine = deepspeed.initialize(model=module, model_parameters=trained(module), config=config)[0]
    if resumes:
        engine.load_checkpoint(folder)
    else:
        plain.train(engine, 3)
        engine.save_checkpoint(folder)
    return live_state.optimizer_state(engine), plain.train(engine, 3)


def test_muon_resumes(folder):
    state, losses = job(2, with_muon, folder / "old", plain.Model, resumes=False)[0]
    assert ("value_head.weight", "momentum_buffer") in state
    head = operated(folder)
    new_state, new_losses = job(2, with_muon, folder / "new", wider_model, resumes=True)[0]
    assert_same(new_state, with_new_head(grown(state, ["embed.weight"]), head))
    assert new_losses == pytest.approx(losses, abs=0.5)


SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": OLD}
LLAMA = {"model_type": "llama", "intermediate_size": 24, **SIZES}
BERT = {"model_type": "bert", "intermediate_size": 24, "type_vocab_size": OLD, **SIZES}
BART = {
    **{"model_type": "bart", "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 35},
    **{"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24},
}


def built(auto_class, settings, lora=None, **changes):
    def build():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**{"vocab_size": OLD, **settings, **changes})
        model = getattr(transformers, auto_class).from_config(config)
        return peft.get_peft_model(model, peft.LoraConfig(r=3, **lora)) if lora else model

    return build


def with_trainer(output, build, stage, rows, resume=None):
    """The optimizer's state at step 3, whether it was reached or loaded, and the losses of all steps."""
    states = []

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 3:
                states.append(live_state.optimizer_state(trainer.model_wrapped))

    config = plain.config(stage, "bf16")
    arguments = transformers.TrainingArguments(
        output,
        **{"max_steps": 7 if resume else 4, "save_steps": 3, "logging_steps": 1, "lr_scheduler_type": "constant"},
        **{"use_cpu": True, "bf16": True, "disable_tqdm": True, "optim": "adamw_torch", "max_grad_norm": 0.0},
        learning_rate=0.005,
        per_device_train_batch_size=config["train_micro_batch_size_per_gpu"],
        deepspeed=config,
    )
    trainer = transformers.Trainer(build(), arguments, train_dataset=rows, callbacks=[Watch()])
    trainer.train(resume_from_checkpoint=resume)
    return states[0], [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def texts(shift=0):
    return [{"input_ids": ids + shift, "labels": ids + shift} for ids in plain.batch(0)]


def resumed_after(folder, stage, before, after, **edits):
    """`before` and `after` are each a model's builder and its data. Gives the states before and after the edit."""
    state, _ = job(2, with_trainer, folder / "run", before[0], stage, before[1])[0]
    edited = folder / "checkpoint-3"
    once(megatron_ext.edit, folder / "run/checkpoint-3", edited, **edits)
    assert not list(edited.glob("*.safetensors"))  # they would have the old shapes
    new_state, losses = job(2, with_trainer, folder / "resumed", after[0], stage, after[1], str(edited))[0]
    assert len(losses) == 7 and losses[6] < losses[3]
    return state, new_state


def check_export(folder, auto_class, state):
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()  # or stage 3 would partition the loaded model
    megatron_ext.export(folder / "checkpoint-3", folder / "model", format="hf")
    model, report = getattr(transformers, auto_class).from_pretrained(folder / "model", output_loading_info=True)
    assert not any(report.values()), report
    masters = {name: values for (name, key), values in state.items() if key == "fp32"}
    assert_same({name: model.get_parameter(name).flatten() for name in masters}, masters)
    return model.config.to_dict()


@pytest.mark.parametrize(
    ("auto_class", "settings", "stage", "names"),
    [
        ("AutoModelForCausalLM", LLAMA, 1, ["model.embed_tokens.weight", "lm_head.weight"]),
        ("AutoModelForCausalLM", {**LLAMA, "tie_word_embeddings": True}, 3, ["model.embed_tokens.weight"]),
        ("AutoModelForMaskedLM", BERT, 2, ["bert.embeddings.word_embeddings.weight", "cls.predictions.bias"]),
        ("AutoModelForSeq2SeqLM", BART, 2, ["model.shared.weight"]),
    ],
    ids=["llama", "tied llama", "bert", "bart"],
)
def test_the_trainer_resumes_with_new_tokens(auto_class, settings, stage, names, folder):
    before = built(auto_class, settings), texts()
    after = built(auto_class, settings, vocab_size=NEW), texts(NEW - OLD)
    state, new_state = resumed_after(folder, stage, before, after, add_tokens=NEW - OLD)
    assert_same(new_state, grown(state, names))
    config = once(check_export, folder, auto_class, new_state)
    assert (config["vocab_size"], config.get("type_vocab_size", OLD)) == (NEW, OLD)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_trainer_resumes_with_five_labels_for_two(stage, folder):
    auto_class = "AutoModelForSequenceClassification"

    def task(labels):
        rows = [{"input_ids": ids, "labels": index % labels} for index, ids in enumerate(plain.batch(0))]
        return built(auto_class, BERT, num_labels=labels), rows

    head = {"classifier.weight": torch.linspace(-0.1, 0.1, 5 * 16).view(5, 16), "classifier.bias": torch.zeros(5)}
    once(torch.save, head, folder / "head.pt")
    state, new_state = resumed_after(folder, stage, task(2), task(5), replace=folder / "head.pt", resize="classifier")
    assert_same(new_state, with_new_head(state, head))
    assert len(once(check_export, folder, auto_class, new_state)["id2label"]) == 5


@pytest.mark.parametrize("stage", [2, 3])
def test_the_copies_that_peft_trains_grow(stage, folder):
    lora = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}
    before = built("AutoModelForCausalLM", LLAMA, lora), texts()
    after = built("AutoModelForCausalLM", LLAMA, lora, vocab_size=NEW), texts(NEW - OLD)
    state, new_state = resumed_after(folder, stage, before, after, add_tokens=NEW - OLD)
    assert_same(new_state, grown(state, [name for name, _ in state if "modules_to_save" in name]))


def test_lora_matrices_grow_once_they_are_named(folder):
    lora = {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}
    before = built("AutoModelForCausalLM", LLAMA, lora), texts()
    after = built("AutoModelForCausalLM", LLAMA, lora, vocab_size=NEW), texts(NEW - OLD)
    names = [
        "base_model.model.model.embed_tokens.lora_embedding_A.default",
        "base_model.model.lm_head.lora_B.default.weight",
    ]
    edits = {"add_tokens": NEW - OLD, "token_tensors": names, "accept_loss": "frozen-weights"}  # the base has them
    state, new_state = resumed_after(folder, 2, before, after, **edits)
    assert_same(new_state, grown(state, names, columns=names[:1]))
    with pytest.raises(CheckpointError, match=r"base_layer\.weight.* was frozen and never saved"):
        megatron_ext.edit(folder / "run/checkpoint-3", folder / "refused", add_tokens=1, dry_run=True)


def resume_in_megatron(case, flags, **changes):
    argv, settings = flags_of(case)
    trainer = Trainer([*argv, *flags], **settings | changes).load()
    logits = trainer.logits(case.truth["probe/input_ids"])
    batch = case.truth["batches/step4"].clone()
    batch[:, ::4] = changes["tokens"] - 1
    return logits, trainer.train([batch] * 4)


@pytest.mark.parametrize(
    ("case", "count", "tp", "pp"),
    [(corpus.LLAMA, 3, 2, 2), (corpus.BLOCKED, 30, 4, 1), (corpus.BLOOM, 100, 2, 2)],
    ids=["within the padding", "at another TP", "past pad-vocab-size-to"],
)
def test_megatron_resumes_with_new_tokens(case, count, tp, pp, folder):
    tokens = case.meta["model"]["true_vocab_size"]
    options = {"tp": tp, "pp": pp, "dp": 1, "for_deepspeed": "current", "vocab_size": tokens}
    result = once(megatron_ext.edit, case.path, folder / "out", add_tokens=count, **options)
    changes = {"tokens": tokens + count, "config": advised_config(result)}
    logits, losses = job(4, resume_in_megatron, case, result.flags, **changes)[0]

    old = case.truth["probe/logits"][..., :tokens]
    expected = torch.cat([old, old.mean(-1, keepdim=True).expand(-1, -1, count)], -1)
    torch.testing.assert_close(logits[..., : tokens + count], expected, atol=1e-4, rtol=0)
    assert losses == sorted(losses, reverse=True)

"""What a converted run's job is told, so that it builds the same model and trains it alike."""

import json

import pytest
import torch

import megatron_ext
from megatron_ext import CheckpointError
from megatron_ext.core.optimizer import LossScale
from megatron_ext.formats.megatron_core import adopted, optimizer
from megatron_ext.trainers.megatron import schedule
from support import corpus, models, reference
from support.core import ITERATION, OLDEST, copy_of
from support.damage import changing


def value_of(flag, result):
    return result.flags[result.flags.index(flag) + 1]


def forks_run(target, **args):
    save, folder = corpus.LLAMA.copy(target)
    for path in folder.glob("mp_rank_*_model_states.pt"):
        with changing(path) as saved:
            vars(saved["args"]).update(args)
    return save


def cores_run(target, scheduler=(), **args):
    save = copy_of(OLDEST, target)
    with changing(save / ITERATION / "common.pt") as common:
        vars(common["args"]).update(args)
        common["opt_param_scheduler"].update(scheduler)
    return save


def test_a_tokenizer_that_is_smaller_than_the_config_says_keeps_every_row(tmp_path):
    """Qwen's has 151,665 tokens for 151,936 rows. The loader drops unasked the rows that the job does not have."""
    models.tiny("qwen2", vocab_size=384).save_pretrained(tmp_path / "model")
    imported = megatron_ext.import_model(tmp_path / "model", tmp_path / "out")
    reshaped = megatron_ext.reshape(tmp_path / "out", tmp_path / "again", tp=2)
    for result, tp in ((imported, 1), (reshaped, 2)):
        tokens = 200
        assert tokens + -tokens % (int(value_of("--make-vocab-size-divisible-by", result)) * tp) == 384


@pytest.mark.parametrize(("stated", "saved"), [("GPT2BPETokenizer", "GPT2BPETokenizer"), ("HFTokenizer", None)])
def test_a_job_with_a_vocab_file_finds_the_tokenizer_that_it_compares(stated, saved, tmp_path):
    megatron_ext.convert(forks_run(tmp_path / "run", tokenizer_type=stated), tmp_path / "out", to="megatron-core")
    assert reference.load(tmp_path / "out" / ITERATION / "common.pt")["args"].tokenizer_type == saved


def test_so_does_one_that_starts_from_gpt2(tmp_path):
    models.tiny("gpt2").save_pretrained(tmp_path / "model")
    megatron_ext.convert(tmp_path / "model", tmp_path / "out", to="megatron-core")
    assert reference.load(tmp_path / "out/release/common.pt")["args"].tokenizer_type == "GPT2BPETokenizer"


def test_the_masks_of_documents_go_along(tmp_path):
    run = forks_run(tmp_path / "run", reset_attention_mask=True, eod_mask_loss=True)
    there = megatron_ext.convert(run, tmp_path / "out", to="megatron-core")
    back = megatron_ext.convert(tmp_path / "out", tmp_path / "back", to="deepspeed")
    for result in (there, back):
        assert {"--reset-attention-mask", "--eod-mask-loss"} <= set(result.flags)
        assert "--reset-position-ids" not in result.flags
    assert "Set gradient_clipping to 1.0" in back.launch[-1]


def test_a_batch_that_still_grows_is_a_loss(tmp_path):
    run = forks_run(tmp_path / "run", rampup_batch_size=["4", "4", "100"])
    with pytest.raises(CheckpointError, match=r"still growing.*--accept-loss global-batch"):
        megatron_ext.convert(run, tmp_path / "out", to="megatron-core")
    run = forks_run(tmp_path / "later", rampup_batch_size=["4", "4", "20"])
    assert "--train-iters" in " ".join(megatron_ext.convert(run, tmp_path / "out", to="megatron-core").notes)


def test_a_given_weight_decay_is_the_schedules_too(tmp_path):
    groups = [{"weight_decay": 0.3}, {}]
    result = megatron_ext.convert(corpus.LLAMA.path, tmp_path / "out", to="megatron-core", group_settings=groups)
    assert value_of("--weight-decay", result) == "0.3"
    assert reference.load(tmp_path / "out" / ITERATION / "common.pt")["opt_param_scheduler"]["end_wd"] == 0.3


def test_adam_without_bias_correction_is_a_loss(tmp_path):
    groups = [{"bias_correction": False}] * 2
    with pytest.raises(CheckpointError, match="--accept-loss optimizer-state"):
        megatron_ext.convert(corpus.LLAMA.path, tmp_path / "out", to="megatron-core", group_settings=groups)


def test_an_optimizer_whose_entries_cannot_be_told_apart_is_a_loss(tmp_path):
    model = models.tiny("llama")
    model.model.layers[0].input_layernorm.weight.requires_grad_(False)
    adam = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    model(torch.zeros(1, 2, dtype=torch.long)).logits.sum().backward()
    adam.step()
    model.save_pretrained(tmp_path / "run")
    torch.save(adam.state_dict(), tmp_path / "run/optimizer.pt")
    with pytest.raises(CheckpointError, match=r"numbers its entries.*--accept-loss optimizer-state"):
        megatron_ext.convert(tmp_path / "run", tmp_path / "out", to="megatron-core")


def test_a_fixed_loss_scale_stays_fixed():
    assert adopted.scale_arguments(LossScale(128.0, dynamic=False)) == {"loss_scale": 128.0}


def test_a_growing_weight_decay_is_in_the_flags(tmp_path):
    run = cores_run(tmp_path / "run", {"start_wd": 0.01, "end_wd": 0.2, "wd_incr_style": "linear"})
    result = megatron_ext.convert(run, tmp_path / "out", to="deepspeed", args={"bias_gelu_fusion": False})
    assert "--start-weight-decay 0.01 --end-weight-decay 0.2 --weight-decay-incr-style linear" in " ".join(result.flags)


def test_what_only_megatron_core_trains_with_is_named(tmp_path):
    result = megatron_ext.convert(cores_run(tmp_path / "run", qk_clip=True), tmp_path / "out", to="torch")
    assert "qk_clip = True" in " ".join(result.notes)


@pytest.mark.parametrize("key", ["moe_router_topk_limited_devices", "moe_router_force_load_balancing"])
def test_another_routing_is_not_exported(key, tmp_path):
    with pytest.raises(CheckpointError, match=key):
        megatron_ext.convert(cores_run(tmp_path / "run", **{key: 1}), tmp_path / "out", to="hf")


def test_a_window_in_only_some_of_mistrals_layers_is_refused(tmp_path):
    config = {"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"] * 16}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="sliding window"):
        megatron_ext.import_model(tmp_path, tmp_path / "out")


def test_the_window_of_the_loss_scale_is_saved_as_a_float():
    scaler = {"scale": 4.0, "growth_tracker": 1, "hysteresis_tracker": 2}
    assert optimizer.loss_scale([{"grad_scaler": scaler}], {"loss_scale_window": 500.0}).history["scale_window"] == 500


RATES = {"max_lr": 1.0, "min_lr": 0.0, "decay_steps": 100, "decay_style": "linear", "num_steps": 20, "num_tokens": 160}


def test_a_warm_up_in_tokens_has_no_counterpart_until_it_is_over():
    assert schedule.of_fork(RATES | {"warmup_steps": 0, "warmup_tokens": 200}, {"seq_length": 8}) is None
    assert schedule.of_fork(RATES | {"warmup_steps": 0, "warmup_tokens": 100}, {"seq_length": 8})


def test_bigsciences_decay_counts_from_the_start_if_no_step_ended_with_the_warm_up():
    found = schedule.of_fork(RATES | {"warmup_steps": 7, "warmup_tokens": 0}, {"seq_length": 8, "lr_decay_tokens": 400})
    assert (found["lr_warmup_steps"], found["lr_decay_steps"]) == (0, 50)

"""The schedule of the learning rate and the weight decay, which Megatron's trainers each save in their own words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

Schedule = dict[str, Any]  # as Megatron-Core saves it. Its steps are samples

_RATE_KEYS = ("max_lr", "min_lr", "lr_warmup_steps", "lr_decay_steps", "lr_decay_style", "num_steps")
_DECAY_KEYS = ("start_wd", "end_wd", "wd_incr_steps", "wd_incr_style")
_STYLES_OF_ALL = ("constant", "linear", "cosine")


def is_megatrons(scheduler: Any) -> bool:
    """Whether this is a Schedule."""
    return isinstance(scheduler, dict) and set(scheduler) == {*_RATE_KEYS, *_DECAY_KEYS}


def _in_samples(saved: Schedule, args: Mapping[str, Any]) -> Schedule | None:
    """The forks can count tokens instead. That is the same schedule if every sample has had the same length."""
    decay_tokens = saved.get("lr_decay_tokens") or args.get("lr_decay_tokens")
    warmup_tokens = saved.get("lr_warmup_tokens")
    if not decay_tokens:  # then the decay takes no account of a warm-up in tokens, so only a finished one is no matter
        if not warmup_tokens:
            return saved
        is_over = saved.get("num_tokens", 0) >= warmup_tokens and saved["num_steps"] >= saved["lr_warmup_steps"]
        return saved if is_over and saved["lr_decay_style"] in _STYLES_OF_ALL else None
    length = args.get("seq_length")
    if not length or saved.get("num_tokens") != saved["num_steps"] * length:
        return None
    by_tokens = {"lr_decay_steps": decay_tokens, "lr_warmup_steps": warmup_tokens}
    in_samples = {key: tokens / length for key, tokens in by_tokens.items() if tokens}
    if warmup_tokens == 0 and saved["num_steps"] > saved["lr_warmup_steps"]:
        in_samples["lr_warmup_steps"] = 0.0  # no step ended just where the warm-up did, so the decay counts from 0
    return saved | {key: int(samples) if samples.is_integer() else samples for key, samples in in_samples.items()}


def constant_decay(weight_decay: float) -> Schedule:
    """The part of a schedule that keeps the weight decay as it is."""
    return {"start_wd": weight_decay, "end_wd": weight_decay, "wd_incr_steps": 1, "wd_incr_style": "constant"}


def of_fork(scheduler: Any, args: Mapping[str, Any]) -> Schedule | None:
    """The schedule that either fork of Megatron-DeepSpeed saved. None for any other, such as GPT-NeoX's."""
    if not isinstance(scheduler, dict):
        return None
    saved = {f"lr_{key}" if str(key).startswith(("warmup_", "decay_")) else key: scheduler[key] for key in scheduler}
    if not set(_RATE_KEYS) <= saved.keys():
        return None
    in_samples = _in_samples(constant_decay(args.get("weight_decay", 0.0)) | saved, args)
    return in_samples and {key: in_samples[key] for key in (*_RATE_KEYS, *_DECAY_KEYS)}


def for_deepspeedai(schedule: Schedule, tokens: int) -> dict[str, Any] | None:
    """As that fork saves it, after this many tokens. None if it has no such schedule."""
    if schedule["lr_decay_style"] not in (*_STYLES_OF_ALL, "inverse-square-root"):
        return None
    return schedule | {"lr_warmup_tokens": None, "lr_decay_tokens": None, "num_tokens": tokens}


def for_bigscience(schedule: Schedule, tokens: int) -> dict[str, Any] | None:
    """The same for BigScience's fork, whose weight decay is constant."""
    if schedule["lr_decay_style"] not in _STYLES_OF_ALL or schedule["start_wd"] != schedule["end_wd"]:
        return None
    return {key.removeprefix("lr_"): schedule[key] for key in _RATE_KEYS} | {"num_tokens": tokens, "warmup_tokens": 0}

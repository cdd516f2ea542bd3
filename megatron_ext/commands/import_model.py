"""import: a transformers model as a checkpoint that a Megatron trainer starts from."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, cast

from megatron_ext import quoting, release
from megatron_ext.commands import arguments, hub, writing
from megatron_ext.commands.export import DTypeName, dtype_named
from megatron_ext.commands.options import ImportOptions, PathLike, ReshapeOptions, check
from megatron_ext.commands.reshape import write_native
from megatron_ext.commands.writing import Result
from megatron_ext.containers.files import read_json
from megatron_ext.dtypes import BFLOAT16, FLOAT32, TRAINING_DTYPES, DType
from megatron_ext.errors import CheckpointError, choices, some
from megatron_ext.executor.staging import check_apart
from megatron_ext.families import hf_config, trainer_settings
from megatron_ext.families.architecture import Architecture
from megatron_ext.families.megatron import BIGSCIENCE, DEEPSPEEDAI, NEOX, QKV_LAYOUTS, TRAINERS
from megatron_ext.formats import fresh, huggingface, state_dict
from megatron_ext.formats.checkpoint import Checkpoint
from megatron_ext.formats.source import well_formed
from megatron_ext.planner.plan import Plan, dtype_of
from megatron_ext.release import Release
from megatron_ext.tensors import Value, Zeros

if TYPE_CHECKING:
    from typing_extensions import Unpack

# With these the trainer takes the weights, and keeps its own optimizer settings, scheduler and seeds.
_START = {DEEPSPEEDAI: ["--finetune"], BIGSCIENCE: ["--finetune", "--no-load-optim", "--override-lr-scheduler"]}


def _usual_release(trainer: str, dtype: DType) -> str:
    """GPT-NeoX 2.0 runs on DeeperSpeed 0.8.3. BigScience's fork needs torch 1, which today's DeepSpeed refuses."""
    if trainer == BIGSCIENCE:
        return "0.6.3" if dtype == BFLOAT16 else "0.6.0"
    return "0.8.3" if trainer == NEOX else release.CURRENT


def _with_all_biases(architecture: Architecture, values: dict[str, Value]) -> tuple[Architecture, dict[str, Value]]:
    full, dtype = (
        replace(architecture, qkv_bias=True, output_bias=True, mlp_bias=True),
        dtype_of(values[huggingface.EMBEDDING]),
    )
    zeros = {
        name: {part: Zeros(shape, dtype) for part, shape in parts.items()} for name, parts in full.tensors().items()
    }
    return full, {**zeros, **values}


def _is_blocked(architecture: Architecture, trainer: str, layout: str | None, stage: int | None) -> bool:
    """By default as the fork's latest commit wants it, unless that cannot run the model: it has lost rotary too."""
    if layout not in (None, *QKV_LAYOUTS):
        raise CheckpointError(f"--qkv-layout takes {choices(QKV_LAYOUTS)}, not {layout}.")
    possible = trainer == DEEPSPEEDAI and not architecture.grouped_query
    if layout == "blocked" and not possible:
        raise CheckpointError(
            "Only the deepspeedai fork has the blocked QKV layout, and not for grouped-query attention."
        )
    if layout == "blocked" and architecture.positions == "rotary" and (stage or 0) < 2:
        raise CheckpointError(
            "The commits of the fork that have the blocked QKV layout cannot run rotary positions in a pipeline. "
            "Leave --qkv-layout out."
        )
    return layout == "blocked" if layout else possible and architecture.positions != "rotary"


def _as_yaml(settings: dict[str, Any], separator: str = " ") -> str:
    """Flat settings as JSON that PyYAML reads alike. It takes 1e-05 for a string, and 1.0e-05 for a number."""
    items = []
    for key, value in settings.items():
        text = quoting.json_line(value)
        if isinstance(value, float) and "." not in text:
            text = text.replace("e", ".0e")
        items.append(f"{json.dumps(key)}: {text}")
    return "{" + f",{separator}".join(items) + "}"


def _neox_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    precision = {"float32": "fp32", "float16": "fp16"}.get(checkpoint.dtype.name, "bfloat16")
    settings = {k: v for k, v in checkpoint.args.items() if k not in ("padded_vocab_size", "checkpoint_version")}
    degrees = {"model_parallel_size": checkpoint.topology.tp, "pipe_parallel_size": checkpoint.topology.pp}
    return {**settings, **degrees, "precision": precision}


def import_model(
    model: PathLike,
    target: PathLike,
    *,
    trainer: Literal["deepspeedai", "bigscience", "neox"] | None = None,
    dtype: DTypeName | None = None,
    add_zero_biases: bool = False,
    **options: Unpack[ImportOptions],
) -> Result:
    """`model` is a folder or a hub name. By default the family's own trainer is chosen, and the model's dtype."""
    check(options, ImportOptions)
    arguments.check({**options, "add_zero_biases": add_zero_biases})
    if trainer not in (None, *TRAINERS):
        raise CheckpointError(f"--trainer takes {choices(TRAINERS)}, not {trainer}.")
    path, folder = writing.target_path(target), hub.locate(model)
    if not (folder / "config.json").is_file():
        raise CheckpointError(f"{folder} has no config.json. Give the folder that save_pretrained wrote.")
    check_apart(path, [], [folder])
    with well_formed(folder):
        config = read_json(folder / "config.json")
        family = hf_config.family_of(config)
        architecture, chosen = hf_config.to_architecture(config, family), trainer or family.trainer
        tensors, files = state_dict.read(folder, options.get("check_crc", True))
        values = huggingface.read(tensors, architecture, family)
        dropout = hf_config.dropout(config, family)
    if add_zero_biases:
        architecture, values = _with_all_biases(architecture, values)
    if beyond := trainer_settings.beyond(architecture, chosen):
        able = [name for name in TRAINERS if not trainer_settings.beyond(architecture, name)]
        remedy = f"Choose --trainer {choices(able)}." if able else "It is not approximated."
        if not trainer_settings.beyond(_with_all_biases(architecture, values)[0], chosen):
            remedy = "--add-zero-biases gives the same function, with biases that then train too."
        raise CheckpointError(f"The {chosen} trainer cannot express {some(beyond)}. {remedy}")
    own = dtype_of(values[huggingface.EMBEDDING])
    kind = dtype_named(dtype) if dtype else TRAINING_DTYPES.get(own.name, FLOAT32)
    writer = Release.requested(options.get("for_deepspeed") or _usual_release(chosen, kind))
    asked = options.get("zero_stage")
    blocked = _is_blocked(architecture, chosen, options.get("qkv_layout"), asked)
    checkpoint = fresh.checkpoint(
        values, architecture, chosen, dtype=kind, stage=int(asked != 0), blocked=blocked, writer=writer, origin=folder
    )
    extras = [folder / name for name in ("config.json", "generation_config.json") if (folder / name).is_file()]
    written: list[Checkpoint] = []

    def complete(plan: Plan, result: Checkpoint, tag: str) -> None:
        """The config goes along, so that an export gives the same model type and token ids."""
        written.append(result)
        for extra in extras:
            plan.copy_file(f"{tag}/{extra.name}", extra)
        if chosen == NEOX:
            plan.write(f"{tag}/configs/model.yml", _as_yaml(_neox_settings(result) | dropout, "\n ") + "\n")

    reshaping = cast(ReshapeOptions, {**options, "zero_stage": asked or None, "new_rows": "mean"})
    request = ("import", chosen, kind.name, asked, add_zero_biases)
    result = write_native(replace(checkpoint, files=(*files, *extras)), path, request, reshaping, complete=complete)
    if chosen == NEOX:
        settings = {**_neox_settings(written[0]), **dropout, "finetune": True, "load": str(path)}
        return replace(result, launch=(*result.launch[:2], f"GPT-NeoX 2.0 config: {_as_yaml(settings)}"))
    precision = {"float16": ["--fp16"], "bfloat16": ["--bf16"]}.get(kind.name, [])
    flags = [str(flag) for flag in trainer_settings.arguments(architecture, chosen)[1]]
    for key, rate in dropout.items():  # both forks would otherwise take 0.1
        flags += [f"--{key.replace('_', '-')}", str(rate)]
    flags += [*precision, "--deepspeed", *_START[chosen]]
    later = f"{' '.join(_START[chosen])}: for the first launch only. Your optimizer settings then apply."
    return replace(result, flags=(*flags, *result.flags), launch=(*result.launch, later))

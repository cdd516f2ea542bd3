"""Every option, declared once. declaration.py says how to read a line."""

# No `from __future__ import annotations`: the annotations are read while the program runs.
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, Literal, TypedDict

from megatron_ext.options.declaration import (
    COMMAND,
    NOT_IN_REQUEST,
    RUNNING,
    SOURCE,
    TARGET,
    Default,
    Flag,
    Option,
    declared_in,
)
from megatron_ext.options.values import (
    ALL_OR_PATTERNS,
    BOUNDARIES,
    DTYPE,
    FILE,
    FILES,
    FUNCTION,
    GROUP_SETTINGS,
    NUMBERS,
    PATH_OR_HUB_NAME,
    PATTERNS,
    RENAMING,
    ROWS_OR_KEEP,
    SAFEGUARD,
    SIZE,
    STORAGE_OPTIONS,
    SWITCH,
    TEXT,
    TEXTS,
    TRAINER_SETTINGS,
    WHOLE_NUMBER,
    WORD,
)

PathLike = str | os.PathLike[str]
Patterns = str | Sequence[str]  # names, or regular expressions for whole names
DTypeName = Literal["float32", "bfloat16", "float16"]
_TrainerName = Literal["deepspeedai", "bigscience", "neox", "megatron-core"]

# These four belong to commands that share no base.
_CheckCrc = Annotated[
    bool, SAFEGUARD, Flag(SOURCE, "Do not check the CRCs of what is read.", "--no-check-crc", turns_off=True)
]
_StorageOptions = Annotated[
    Mapping[str, Any] | None,
    STORAGE_OPTIONS,
    NOT_IN_REQUEST,
    Flag(SOURCE, "An option of fsspec's, for URLs. Repeatable.", "--storage-option"),
]
_QkvLayout = Annotated[Literal["grouped", "blocked"] | None, WORD, Flag(TARGET, "The fused QKV layout to write.")]
_RenamePrefix = Annotated[
    Mapping[str, str] | None, RENAMING, Flag(COMMAND, "Replace the prefix OLD of names with NEW.", "--rename")
]


class ReadOptions(TypedDict, total=False):
    """What every command may be told about its source."""

    tag: Annotated[
        str | None,
        TEXT,
        NOT_IN_REQUEST,  # it shows in which files are read
        Flag(SOURCE, "The tag folder to read, in place of the one that 'latest' names."),
    ]
    rules: Annotated[PathLike | None, FILE, Flag(SOURCE, "A TOML file that describes a custom model.")]
    args: Annotated[
        Mapping[str, Any] | None, TRAINER_SETTINGS, Flag(SOURCE, "A trainer setting that the files lack.", "--arg")
    ]
    vocab_size: Annotated[int | None, WHOLE_NUMBER, Flag(SOURCE, "The true vocabulary size, where it is not recorded.")]
    check_crc: _CheckCrc
    storage_options: _StorageOptions


class MergeOptions(ReadOptions, total=False):
    """For a command that needs one value for each tensor."""

    replicas: Annotated[Literal["average", "first"] | None, WORD, Flag(SOURCE, "What to do with replicas that differ.")]
    trust: Annotated[Literal["masters", "weights"] | None, WORD, Flag(SOURCE, "Which to believe if they disagree.")]


class RunOptions(TypedDict, total=False):
    """How a writing command runs its plan."""

    accept_loss: Annotated[
        Sequence[str] | str | None,
        TEXTS,
        Flag(RUNNING, "Go on despite the loss that a refusal named. Repeatable.", metavar="NAME"),
    ]
    dry_run: Annotated[bool, SWITCH, NOT_IN_REQUEST, Flag(RUNNING, "Plan and report, but write nothing.")]
    overwrite: Annotated[bool, SWITCH, NOT_IN_REQUEST, Flag(RUNNING, "Replace an earlier result of the same kind.")]
    restart: Annotated[
        bool, SWITCH, NOT_IN_REQUEST, Flag(RUNNING, "Throw away a stopped run instead of continuing it.")
    ]
    fsync: Annotated[
        bool, SAFEGUARD, NOT_IN_REQUEST, Flag(RUNNING, "Do not wait for the disk.", "--no-fsync", turns_off=True)
    ]
    lock: Annotated[
        bool, SAFEGUARD, NOT_IN_REQUEST, Flag(RUNNING, "For file systems without locks.", "--no-lock", turns_off=True)
    ]
    workers: Annotated[
        int | None, WHOLE_NUMBER, NOT_IN_REQUEST, Flag(RUNNING, "Threads. By default, the CPUs that the job was given.")
    ]
    memory: Annotated[int | None, SIZE, NOT_IN_REQUEST, Flag(RUNNING, "For all buffers together. 128MiB by default.")]
    distributed: Annotated[
        bool,
        SWITCH,  # the command line turns it on, unless it is given the flag
        NOT_IN_REQUEST,
        Flag(RUNNING, "Do not share the work, even under srun or mpirun.", "--alone", turns_off=True),
    ]
    array: Annotated[
        bool, SWITCH, NOT_IN_REQUEST, Flag(RUNNING, "Share the work over the tasks of this SLURM job array.")
    ]
    progress: Annotated[Callable[[int, int], None] | None, FUNCTION, NOT_IN_REQUEST]
    notify: Annotated[Callable[[str], None] | None, FUNCTION, NOT_IN_REQUEST]


class WriteOptions(MergeOptions, RunOptions, total=False):
    """For a command that reads a checkpoint and writes a result."""


class TargetOptions(TypedDict, total=False):
    """The job that will load a save directory."""

    tp: Annotated[int | None, WHOLE_NUMBER, Flag(TARGET, "Tensor-parallel degree.")]
    pp: Annotated[int | None, WHOLE_NUMBER, Flag(TARGET, "Pipeline-parallel degree.")]
    dp: Annotated[int | None, WHOLE_NUMBER, Flag(TARGET, "Data-parallel degree.")]
    ep: Annotated[int | None, WHOLE_NUMBER, Flag(TARGET, "Expert-parallel degree.")]
    vpp: Annotated[int | None, WHOLE_NUMBER, Flag(TARGET, "Virtual stages on each pipeline rank (Megatron-Core).")]
    zero_stage: Annotated[int | None, WHOLE_NUMBER, Flag(TARGET, "ZeRO stage, 0 to 3.")]
    for_deepspeed: Annotated[
        str | None, TEXT, Flag(TARGET, "The release that will load it, or 'current'.", metavar="VERSION")
    ]
    padded_vocab_size: Annotated[
        int | Literal["keep"] | None, ROWS_OR_KEEP, Flag(TARGET, "Rows of the padded vocabulary.")
    ]
    pp_partition_method: Annotated[str | None, TEXT, Flag(TARGET, "Such as 'type:transformer|embedding' or 'uniform'.")]
    group_settings: Annotated[
        Sequence[dict[str, Any]] | None, GROUP_SETTINGS, Flag(TARGET, "Each optimizer group's settings, as a list.")
    ]
    qkv_layout: _QkvLayout


class ImportOptions(TargetOptions, RunOptions, total=False):
    """The options of `import_model`."""

    check_crc: _CheckCrc
    storage_options: _StorageOptions
    trainer: Annotated[
        _TrainerName | None, WORD, Flag(COMMAND, "By default the family's own, or another that can run it.")
    ]
    dtype: Annotated[DTypeName | None, DTYPE, Flag(COMMAND, "By default the model's own.")]
    add_zero_biases: Annotated[bool, SWITCH, Flag(COMMAND, "Where the trainer needs all or none.")]


class ReshapeOptions(WriteOptions, TargetOptions, total=False):
    """The options of `reshape`."""

    dtype: Annotated[DTypeName | None, DTYPE, Flag(TARGET, "Move the run between float16 and bfloat16.")]
    new_rows: Annotated[Literal["zero", "mean"] | None, WORD, Flag(TARGET, "What new vocabulary rows start as.")]
    expert_group_size: Annotated[
        int | None, WHOLE_NUMBER, Flag(TARGET, "The max_group_size at which the job splits its groups of experts.")
    ]
    pipeline_parts: Annotated[
        Sequence[int] | None, BOUNDARIES, Flag(TARGET, "The stage boundaries of a custom pipeline.")
    ]
    sub_group_size: Annotated[int | None, WHOLE_NUMBER, Flag(TARGET, "Stage 3's sub_group_size.")]
    keep_fp32: Annotated[Patterns | None, PATTERNS, Flag(TARGET, "Parameters that the stage 3 job holds in fp32.")]
    zero_init: Annotated[
        Patterns | None, PATTERNS, Flag(TARGET, "For Muon: what the stage 3 job builds under zero.Init, or 'none'.")
    ]
    fsdp_version: Annotated[int | None, WHOLE_NUMBER, Flag(TARGET, "1 or 2: the FSDP of a Trainer or Accelerate job.")]
    state_dict_type: Annotated[Literal["sharded", "full"] | None, WORD, Flag(TARGET, "That job's state_dict_type.")]
    model_key: Annotated[str | None, TEXT, Flag(TARGET, "The model's key in what dcp.load gets.", metavar="KEY")]
    optimizer_key: Annotated[str | None, TEXT, Flag(TARGET, "The optimizer's key there.", metavar="KEY")]


class ConvertOptions(ReshapeOptions, total=False):
    """The options of `convert`."""

    to: Annotated[
        Literal["deepspeed", "universal", "megatron-core", "dcp", "torch", "hf"] | None,
        WORD,
        Flag(COMMAND, "dcp is for FSDP, torch for one process or DDP, and hf for transformers' from_pretrained."),
    ]
    trim_vocab: Annotated[bool, SWITCH, Flag(TARGET, "Keep only the padding rows that --tp needs (universal).")]
    trainer: Annotated[_TrainerName | None, WORD, Flag(TARGET, "The Megatron trainer whose names the result gets.")]
    add_zero_biases: Annotated[bool, SWITCH, Flag(TARGET, "Where that trainer needs all or none.")]
    config: Annotated[PathLike | None, PATH_OR_HUB_NAME, Flag(SOURCE, "The model's config.json, if the save has none.")]
    tokenizer: Annotated[PathLike | None, PATH_OR_HUB_NAME, Flag(TARGET, "Copy this tokenizer along (hf).")]


class EditOptions(ReshapeOptions, total=False):
    """The options of `edit`."""

    # The request holds fingerprints of the new values in place of `replace` and `function`.
    replace: Annotated[
        PathLike | Sequence[PathLike] | Mapping[str, Any],
        FILES,
        Default(()),
        NOT_IN_REQUEST,
        Flag(COMMAND, "Take its tensors in place of ours."),
    ]
    resize: Annotated[
        Patterns, PATTERNS, Default(()), Flag(COMMAND, "--replace may change their shape. Their moments become zero.")
    ]
    add_tokens: Annotated[
        int | None, WHOLE_NUMBER, Flag(COMMAND, "Give embeddings and head this many new tokens, as mean rows.")
    ]
    token_tensors: Annotated[
        Patterns, PATTERNS, Default(()), Flag(COMMAND, "What --add-tokens grows, where the names do not tell.")
    ]
    config: Annotated[PathLike | None, PATH_OR_HUB_NAME, Flag(COMMAND, "A config.json in place of the saved one.")]
    function: Annotated[Callable[[str, Any], Any] | None, FUNCTION, NOT_IN_REQUEST]
    function_of: Annotated[Patterns, PATTERNS, Default(".*")]
    freeze: Annotated[Patterns, PATTERNS, Default(()), Flag(COMMAND, "Drop their masters and moments.")]
    unfreeze: Annotated[Patterns, PATTERNS, Default(()), Flag(COMMAND, "Give them masters and moments.")]
    into_group: Annotated[int | None, WHOLE_NUMBER, Flag(COMMAND, "The optimizer group that unfrozen parameters join.")]
    reset_moments: Annotated[
        bool | Patterns,
        ALL_OR_PATTERNS,
        Default(False),
        Flag(COMMAND, "Set all moments to zero.", takes=SWITCH),
        Flag(COMMAND, "Set only theirs to zero.", "--reset-moments-of"),
    ]
    reset_step: Annotated[bool, SWITCH, Flag(COMMAND, "Set every step and sample count to zero.")]
    drop: Annotated[Patterns, PATTERNS, Default(()), Flag(COMMAND, "Leave these tensors out.")]
    rename_prefix: _RenamePrefix


class UniversalOptions(WriteOptions, total=False):
    """The options of `to_universal`."""

    tp: Annotated[int | None, WHOLE_NUMBER, Flag(COMMAND, "The TP that the job will load at.")]
    ep: Annotated[int | None, WHOLE_NUMBER, Flag(COMMAND, "The EP that the job will load at.")]
    qkv_layout: _QkvLayout
    trim_vocab: Annotated[bool, SWITCH, Flag(COMMAND, "Keep only the padding rows that --tp needs.")]


class ExportOptions(WriteOptions, total=False):
    """The options of `export`."""

    format: Annotated[
        Literal["safetensors", "torch", "hf", "peft"],
        WORD,
        Default("safetensors"),
        Flag(COMMAND, "hf is for transformers' from_pretrained, and peft for PEFT's."),
    ]
    dtype: Annotated[DTypeName, DTYPE, Default("float32"), Flag(COMMAND)]
    max_shard_size: Annotated[int, SIZE, Default("5GB"), Flag(COMMAND)]
    strip_prefix: Annotated[
        Sequence[str] | str, TEXTS, Default(()), Flag(COMMAND, "Take it off the names.", metavar="PREFIX")
    ]
    rename_prefix: _RenamePrefix
    base: Annotated[
        PathLike | None, PATH_OR_HUB_NAME, Flag(COMMAND, "Take weights that were never saved from it.", metavar="MODEL")
    ]
    merge_lora: Annotated[bool, SWITCH, Flag(COMMAND, "Add the LoRA adapter to the weights.")]
    adapter: Annotated[str | None, TEXT, Flag(COMMAND, "The adapter, if the run trains several.", metavar="NAME")]
    adapter_config: Annotated[PathLike | None, FILE, Flag(COMMAND, "Its adapter_config.json, if the save has none.")]
    only: Annotated[Patterns, PATTERNS, Default(()), Flag(COMMAND, "Write only these tensors.")]
    drop: Annotated[Patterns, PATTERNS, Default(()), Flag(COMMAND, "Leave these tensors out.")]
    allow_missing: Annotated[bool, SWITCH, Flag(COMMAND, "Go on without those weights.")]
    exclude_frozen: Annotated[bool, SWITCH, Flag(COMMAND, "Leave out frozen parameters.")]
    tokenizer: Annotated[PathLike | None, PATH_OR_HUB_NAME, Flag(COMMAND, "Copy this tokenizer along (hf, peft).")]
    config: Annotated[PathLike | None, PATH_OR_HUB_NAME, Flag(COMMAND, "The config.json to start from (hf).")]


class AverageOptions(ExportOptions, total=False):
    """The options of `average`."""

    weights: Annotated[Sequence[float] | None, NUMBERS, Flag(COMMAND, "Each source's share. By default all alike.")]
    keep_optimizer: Annotated[
        bool, SWITCH, Flag(COMMAND, "Write the last source's checkpoint, to resume from the mean.")
    ]


class InspectOptions(ReadOptions, total=False):
    """The options of `inspect`."""

    gpus: Annotated[int | None, WHOLE_NUMBER, Flag(COMMAND, "List the topologies that fit this many GPUs.")]


class DiffOptions(ReadOptions, total=False):
    """The options of `diff`."""

    weights_only: Annotated[bool, SWITCH, Flag(COMMAND, "Leave out optimizer and run state.")]
    tag_b: Annotated[str | None, TEXT, Flag(COMMAND, "The tag in B. --tag is the one in A.")]


@cache
def by_keyword() -> Mapping[str, Option]:
    """Every option. A keyword takes the same kind of value in all commands; only its help and default may differ."""
    options = {}
    for kind in (
        InspectOptions,
        DiffOptions,
        ConvertOptions,
        ImportOptions,
        EditOptions,
        UniversalOptions,
        AverageOptions,
    ):
        for option in declared_in(kind):
            options[option.keyword] = option
    return options

"""Lays out a whole save: chooses its form, fits the run to the job that will load it, and says how to launch that."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from megatron_ext.containers.dcp.index_read import KeyPath
from megatron_ext.core import quoting
from megatron_ext.core.checkpoint import Checkpoint, Edited, Topology, Wrapper
from megatron_ext.core.dtypes import FLOAT16, dtype_named
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import Kind
from megatron_ext.core.plan import Plan, ResultKind
from megatron_ext.formats.protocol import LaidOut, LaunchAdvice, Target
from megatron_ext.formats.pytorch import entry_names, finding, layout, write_sharded, write_verl, write_whole
from megatron_ext.formats.pytorch.layout import Form, Keys, TorchLayout
from megatron_ext.models import compiled
from megatron_ext.options import ConvertOptions
from megatron_ext.storage import folders
from megatron_ext.trainers.model_folder import ADAPTER_FILES, WEIGHT_FILES
from megatron_ext.trainers.peft import names as peft_names
from megatron_ext.trainers.wrappers import recognition, run_files, trainer_folder
from megatron_ext.transforms import group_settings, optimizer_state, rename, whole_model

_THROUGH_ACCELERATE = (Wrapper.TRAINER, Wrapper.ACCELERATE)
_LIGHTNING_KEYS = Keys(model=("state_dict",), optimizer=("optimizer_0",))
_BY_RANK_KEY = re.compile(r"(dp_)?rank_\d+")


def fsdp_form(checkpoint: Checkpoint, options: ConvertOptions) -> Form:
    """The source's own, unless the user converts to DCP or names the job's kind of state dict."""
    state_dict_type = options.get("state_dict_type")
    if options.get("fsdp_version") not in (None, 1, 2):
        raise CheckpointError(f"--fsdp-version takes 1 or 2, not {options.get('fsdp_version')}.")
    if checkpoint.wrapper not in _THROUGH_ACCELERATE:
        if state_dict_type == "full":
            raise CheckpointError("--state-dict-type full is for Trainer and Accelerate. Use '--to torch'.")
    elif options.get("fsdp_version") == 1:
        if checkpoint.wrapper == Wrapper.TRAINER and peft_names.adapters_in(checkpoint):
            raise CheckpointError("Under FSDP1, Trainer restores no adapter's weights, from any save. Use FSDP2.")
        if state_dict_type == "sharded":
            raise CheckpointError(
                "Under FSDP1, Trainer and Accelerate restore no moments from a sharded save. "
                "Use --state-dict-type full, or FSDP2."
            )
        return Form.FULL
    if state_dict_type:
        return Form.FULL if state_dict_type == "full" else Form.SHARDED
    if isinstance(checkpoint.native, TorchLayout) and not options.get("to"):
        return checkpoint.native.form
    return Form.SHARDED


def topology_for(checkpoint: Checkpoint, options: ConvertOptions, form: Form) -> Topology:
    """The job's degrees. By default it has the source's GPUs or, when it gives up sharding, one."""
    own_form = checkpoint.native.form if isinstance(checkpoint.native, TorchLayout) else None
    dp = 1 if form == Form.UNSHARDED and own_form != form else checkpoint.topology.dp
    topology = Topology(dp=dp).with_degrees(options)
    if topology.pp > 1 or topology.ep > 1:
        raise CheckpointError(
            "A PyTorch save has whole layers and experts under their own names. Leave --pp and --ep out."
        )
    if topology.tp > 1 and form != Form.SHARDED:
        raise CheckpointError("Only a sharded save loads under tensor parallelism. Leave --tp out, or use '--to dcp'.")
    return topology


def _key_path(given: str | None, default: KeyPath) -> KeyPath:
    if given is None:
        return default
    return tuple(filter(None, given.strip().split(".")))


def _keys(checkpoint: Checkpoint, options: ConvertOptions, form: Form) -> Keys:
    is_given = options.get("model_key") is not None or options.get("optimizer_key") is not None
    if is_given and (form != Form.SHARDED or checkpoint.wrapper in _THROUGH_ACCELERATE):
        raise CheckpointError("This job's keys are fixed by its trainer. Leave --model-key and --optimizer-key out.")
    keys = _LIGHTNING_KEYS if checkpoint.wrapper == Wrapper.LIGHTNING and not layout.is_fabrics(checkpoint) else Keys()
    if isinstance(checkpoint.native, TorchLayout) and checkpoint.native.keys:
        keys = checkpoint.native.keys
    model = _key_path(options.get("model_key"), keys.model)
    return replace(keys, model=model, optimizer=_key_path(options.get("optimizer_key"), keys.optimizer))


def _with_group_settings(checkpoint: Checkpoint, options: ConvertOptions) -> Checkpoint:
    checkpoint = group_settings.with_given(checkpoint, options.get("group_settings"))
    if checkpoint.optimizer and any(group.settings is None for group in checkpoint.groups[0]):
        raise CheckpointError(
            "PyTorch restores the learning rate and other settings from the checkpoint, and this elastic save has "
            "none. Give them with --group-settings."
        )
    return checkpoint


def _with_scaler(checkpoint: Checkpoint, plan: Plan, dtype: str | None) -> Checkpoint:
    """With an fp16 run's loss scale where its job looks for a GradScaler. A job in another precision must find none."""
    files = dict(checkpoint.side_files)
    client_state = dict(checkpoint.client_state)
    scale = checkpoint.optimizer.loss_scale if checkpoint.optimizer else None
    has_scaler = run_files.SCALER in files or any(map(run_files.loss_scale_of, client_state.values()))
    if dtype and dtype_named(dtype) != FLOAT16:
        files.pop(run_files.SCALER, None)
    elif scale and not has_scaler:
        if checkpoint.wrapper in _THROUGH_ACCELERATE:
            write_whole.save(plan, run_files.SCALER, run_files.scaler_state(scale))
        else:
            key = "MixedPrecision" if checkpoint.wrapper == Wrapper.LIGHTNING else "scaler"
            client_state[key] = run_files.scaler_state(scale)
    return replace(checkpoint, side_files=files, client_state=client_state)


def _with_step(checkpoint: Checkpoint, form: Form) -> Checkpoint:
    """A job without a wrapper keeps its step in its client state. DeepSpeed and verl keep it for the job."""
    step = checkpoint.progress.step
    native = checkpoint.native
    was_kept_for_job = not isinstance(native, TorchLayout) or native.form == Form.BY_RANK
    if not was_kept_for_job or form == Form.BY_RANK or checkpoint.wrapper or step is None:
        return checkpoint
    return replace(checkpoint, client_state={"step": step, **checkpoint.client_state})


def _as_loader_names(checkpoint: Checkpoint, strips_compiled: bool) -> Checkpoint:
    """A state_dict has no name of checkpoint_wrapper's, and that from get_state_dict none of torch.compile's."""

    def new_name(name: str) -> str:
        name = name.replace(entry_names.CHECKPOINT_WRAPPER, "")
        return compiled.plain(name) if strips_compiled else name

    if all(new_name(name) == name for name in checkpoint.parameters):
        return checkpoint
    aliases = {name: owner for name, owner in checkpoint.aliases.items() if new_name(name) != new_name(owner)}
    checkpoint = rename.renamed(replace(checkpoint, aliases=aliases), new_name)
    values = {new_name(name): value for name, value in checkpoint.outline.object_values.items()}
    return replace(checkpoint, outline=replace(checkpoint.outline, object_values=values))


def _frozen_notes(checkpoint: Checkpoint, form: Form) -> list[Note]:
    """What the job must do about frozen parameters, for its optimizer to have the save's members."""
    if form != Form.UNSHARDED:
        return run_files.frozen_member_notes(checkpoint)
    if not checkpoint.optimizer or checkpoint.wrapper == Wrapper.TRAINER or isinstance(checkpoint.native, TorchLayout):
        return []
    members = checkpoint.settings_by_name()
    frozen = [name for name, each in checkpoint.parameters.items() if each.kind == Kind.FROZEN and name not in members]
    return [Note.of("frozen-are-no-members", names=frozen)] if frozen else []


def _losses(checkpoint: Checkpoint, form: Form, topology: Topology) -> list[Loss]:
    """What the job's loader will not get."""
    losses = []
    if form == Form.UNSHARDED and checkpoint.optimizer and checkpoint.optimizer.unknown_order:
        losses.append(checkpoint.optimizer.unknown_order)

    lacks_weights = checkpoint.missing or checkpoint.excluded is not None
    loads_adapter_alone = checkpoint.wrapper == Wrapper.TRAINER and peft_names.adapters_in(checkpoint)
    if lacks_weights and form != Form.UNSHARDED and not loads_adapter_alone:
        losses.append(Loss(LossName.FROZEN_WEIGHTS, Note.of("fsdp-wants-all-weights")))

    keys = list(checkpoint.client_state)
    if keys and checkpoint.wrapper in _THROUGH_ACCELERATE:
        losses.append(Loss(LossName.RANK_STATE, Note.of("client-state-has-no-place", keys=keys)))
    by_rank = []
    for key, value in checkpoint.client_state.items():
        if isinstance(value, dict) and any(_BY_RANK_KEY.fullmatch(str(inner)) for inner in value):
            by_rank.append(key)
    if by_rank and topology.dp != checkpoint.topology.dp:
        losses.append(Loss(LossName.RANK_STATE, Note.of("state-by-rank-stays", keys=by_rank)))
    return losses


def bytes_per_gpu(checkpoint: Checkpoint, sharing_ranks: int) -> int:
    """Weights and optimizer state on each of the ranks that share them out."""
    nbytes = 0.0
    for parameter in checkpoint.parameters.values():
        itemsizes = [parameter.dtype(state).itemsize for state in (parameter.best, *parameter.moments)]
        nbytes += parameter.numel * sum(itemsizes) / (1 if parameter.kind == Kind.BUFFER else sharing_ranks)
    return round(nbytes)


def _loading_advice(checkpoint: Checkpoint, form: Form, keys: Keys, path: Path) -> list[str]:
    wrapper = checkpoint.wrapper
    lines = []
    if form != Form.UNSHARDED and wrapper in _THROUGH_ACCELERATE:
        if form == Form.FULL:
            lines.append('FSDP config: {"state_dict_type": "FULL_STATE_DICT"}, with either version of FSDP.')
        else:
            lines.append('FSDP config: {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}')
            lines.append("For FSDP1, which restores moments only from a full state dict, pass --fsdp-version 1.")
    if wrapper:
        is_one_file = wrapper == Wrapper.LIGHTNING and form == Form.UNSHARDED
        path = path / layout.LIGHTNING_FILE if is_one_file else path
        if layout.is_fabrics(checkpoint):
            return [f"Resume with fabric.load({quoting.python_string(path)}, state)."]
        return [*lines, run_files.resume_advice(wrapper, path)]
    if form == Form.BY_RANK:
        return ["Put it in the place of the source's folder, inside a copy of verl's global_step folder."]
    if form == Form.UNSHARDED:
        weights = quoting.python_string(path / write_whole.WEIGHTS)
        lines.append(f"Resume with model.load_state_dict(torch.load({weights})).")
        if checkpoint.optimizer:
            lines.append(f"Load {layout.OPTIMIZER} likewise. Give the optimizer the parameters in its param_names.")
        return lines
    model, optimizer = (".".join(map(str, key)) for key in (keys.model, keys.optimizer))
    place_of_model = f"under {model!r}" if model else "at the top"
    return [
        f"Resume with dcp.load(state, checkpoint_id={quoting.python_string(path)}), at any number of GPUs.",
        f"In that state, the model goes {place_of_model} and the optimizer under {optimizer!r}.",
    ]


def _check_side_files(checkpoint: Checkpoint) -> None:
    """Refuses those that a loader would take for a part of the result, as an earlier run in the same folder leaves."""
    for name, path in checkpoint.side_files.items():
        if re.fullmatch(finding.OWN_FILES, name):
            raise CheckpointError(f"{path} is not of this save, and would be taken for the result's. Move it away.")


def _result_kind(files: Collection[str]) -> ResultKind:
    """What a save of these files replaces: one of any form, by the same wrapper."""
    wrapper_files = [name for name in (*recognition.TELLTALE_FILES, layout.LIGHTNING_STATE) if name in files]

    def is_in(path: Path) -> bool:
        is_save = finding.form_of(path) or (
            layout.LIGHTNING_FILE in files and finding.form_of(path / layout.LIGHTNING_FILE)
        )
        return bool(is_save) and all(folders.is_file(path / name) for name in wrapper_files)

    return ResultKind(
        "PyTorch checkpoint of the same trainer",
        is_in,
        own_files=f"{finding.OWN_FILES}|{WEIGHT_FILES}|{recognition.STATE_FILES}",
        shadows=f"{ADAPTER_FILES}|latest",
        own_folders=(layout.SHARDED_MODEL, layout.SHARDED_OPTIMIZER),
    )


def lay_out(checkpoint: Checkpoint, target: Target[ConvertOptions], form: Form) -> LaidOut:
    """Plans the save, from one of these forms or from a portable checkpoint."""
    options = target.options
    if checkpoint.progress.restarted:
        raise CheckpointError("The job keeps counts of its own, so the step cannot be reset. Export the model.")
    trainer_folder.check(checkpoint, trusting=bool(options.get("trust")))
    _check_side_files(checkpoint)
    topology = topology_for(checkpoint, options, form)
    keys = _keys(checkpoint, options, form)
    native = checkpoint.native

    plan = Plan(replaces=_result_kind)
    checkpoint = optimizer_state.carried_over(checkpoint)
    is_other_form = not isinstance(native, TorchLayout) or native.form != form
    if is_other_form:
        uses_get_state_dict = form in (Form.SHARDED, Form.FULL) and options.get("fsdp_version") != 1
        checkpoint = _as_loader_names(checkpoint, strips_compiled=uses_get_state_dict)
    checkpoint = _with_group_settings(checkpoint, options)
    checkpoint = run_files.with_scheduler_for_trainer(checkpoint)
    checkpoint = _with_scaler(checkpoint, plan, options.get("dtype"))
    checkpoint = _with_step(checkpoint, form)
    checkpoint = checkpoint.losing(*_losses(checkpoint, form, topology))
    checkpoint = checkpoint.noting(*whole_model.missing_note(checkpoint))
    if is_other_form:
        checkpoint = checkpoint.noting(*_frozen_notes(checkpoint, form))
    if checkpoint.optimizer is None:
        checkpoint = checkpoint.noting(Note.of("only-weights-written"))

    if form == Form.SHARDED:
        write_sharded.write(plan, checkpoint, keys, topology.gpus)
    elif form == Form.FULL:
        write_whole.write_full(plan, checkpoint)
    elif form == Form.UNSHARDED:
        write_whole.write_unsharded(plan, checkpoint, keys)
    else:
        checkpoint = write_verl.with_settings_for(checkpoint, topology.dp)
        write_verl.write(plan, checkpoint, native.rank_files, topology.dp)

    continuation = run_files.continuation(checkpoint, topology.dp)
    is_unchanged = not is_other_form and checkpoint.edited == Edited.NOTHING
    checkpoint = run_files.write(
        plan, checkpoint, run_files.Job(target.path, topology.gpus, continuation.batch, is_unchanged)
    )
    checkpoint = checkpoint.noting(*continuation.notes).losing(*continuation.losses)

    advice = LaunchAdvice(flags=continuation.flags, topology=topology)
    advice.bytes_per_gpu = bytes_per_gpu(checkpoint, 1 if form == Form.UNSHARDED else topology.gpus)
    advice.lines = [*continuation.lines, *_loading_advice(checkpoint, form, keys, target.path)]
    return LaidOut(plan, checkpoint, advice)

"""The flags that several commands share, and the parsers of their values."""

import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Option

from megatron_ext.errors import CheckpointError

Command = TypeVar("Command", bound=Callable[..., Any])
Flags = dict[str, tuple[Any, Any]]  # name: (annotated type, default)


def _flag(panel: str, kind: Any, default: Any, text: str, *names: str, **more: Any) -> tuple[Any, Any]:
    return Annotated[kind, Option(*names, help=text, rich_help_panel=panel, show_default=False, **more)], default


def _switch(panel: str, name: str, text: str) -> tuple[Any, Any]:
    return _flag(panel, bool, False, text, name)


READ: Flags = {
    "tag": _flag("Source", str | None, None, "The tag folder to read, in place of the one that 'latest' names."),
    "rules": _flag("Source", Path | None, None, "A TOML file that describes a custom model.", readable=False),
    "arg": _flag("Source", list[str] | None, None, "A trainer setting that the files lack.", metavar="KEY=VALUE"),
    "vocab_size": _flag("Source", int | None, None, "The true vocabulary size, where it is not recorded."),
    "no_check_crc": _switch("Source", "--no-check-crc", "Do not check the CRCs of what is read."),
}
MERGE: Flags = {
    "replicas": _flag("Source", str | None, None, "What to do with replicas that differ.", metavar="average|first"),
    "trust": _flag("Source", str | None, None, "Which to believe if they disagree.", metavar="masters|weights"),
}
RUN: Flags = {
    "accept_loss": _flag(
        "Running", list[str] | None, None, "Go on despite the loss that a refusal named. Repeatable.", metavar="NAME"
    ),
    "dry_run": _switch("Running", "--dry-run", "Plan and report, but write nothing."),
    "overwrite": _switch("Running", "--overwrite", "Replace what DST holds under the same names."),
    "restart": _switch("Running", "--restart", "Throw away a stopped run instead of continuing it."),
    "no_fsync": _switch("Running", "--no-fsync", "Do not wait for the disk."),
    "no_lock": _switch("Running", "--no-lock", "For file systems without locks."),
    "workers": _flag("Running", int | None, None, "Threads. By default, the CPUs that the job was given."),
    "memory": _flag("Running", str | None, None, "For all buffers together. 128MiB by default.", metavar="SIZE"),
    "alone": _switch("Running", "--alone", "Do not share the work, even under srun or mpirun."),
    "quiet": _switch("Running", "--quiet", "Show no progress."),
}
DEGREES: Flags = {
    "tp": _flag("Target", int | None, None, "Tensor-parallel degree."),
    "pp": _flag("Target", int | None, None, "Pipeline-parallel degree."),
    "dp": _flag("Target", int | None, None, "Data-parallel degree."),
    "zero_stage": _flag("Target", int | None, None, "ZeRO stage, 0 to 3."),
    "for_deepspeed": _flag(
        "Target", str | None, None, "The release that will load it, or 'current'.", metavar="VERSION"
    ),
    "padded_vocab_size": _flag("Target", str | None, None, "Rows of the padded vocabulary.", metavar="N|keep"),
    "pp_partition_method": _flag("Target", str | None, None, "Such as 'type:transformer|embedding' or 'uniform'."),
    "group_settings": _flag("Target", str | None, None, "Each optimizer group's settings, as a list.", metavar="JSON"),
}
QKV: Flags = {
    "qkv_layout": _flag("Target", str | None, None, "The fused QKV layout to write.", metavar="grouped|blocked")
}
TARGET: Flags = {
    **DEGREES,
    **QKV,
    "new_rows": _flag("Target", str | None, None, "What new vocabulary rows start as.", metavar="zero|mean"),
    "ep": _flag("Target", int | None, None, "Expert-parallel degree."),
    "pipeline_parts": _flag("Target", str | None, None, "The stage boundaries of a custom pipeline.", metavar="0,5,11"),
    "sub_group_size": _flag("Target", int | None, None, "Stage 3's sub_group_size."),
    "keep_fp32": _flag(
        "Target", list[str] | None, None, "Parameters that the stage 3 job holds in fp32.", metavar="PATTERN"
    ),
}


def shared(*groups: Flags) -> Callable[[Command], Command]:
    """Gives a command that takes **flags these flags, as Typer reads them from its signature."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
            for group in groups
            for name, (kind, default) in group.items()
        ]
        command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in own + added}
        return command

    return decorate


def parse_size(text: str, flag: str) -> int:
    """5GB is 5 * 10**9 and 5GiB is 5 * 2**30, as in transformers."""
    found = re.fullmatch(r"\s*(\d{1,15}(?:\.\d{1,15})?)\s*(?:([kmgt])(i?))?b?\s*", text, re.IGNORECASE | re.ASCII)
    power = " kmgt".index((found[2] or " ").lower()) if found else 0
    if not found or (size := int(float(found[1]) * (1024 if found[3] else 1000) ** power)) < 1:
        raise CheckpointError(f"{flag} takes a size such as 500MB or 2GiB, not '{text}'.")
    return size


def pairs(items: list[str] | None, flag: str, form: str) -> dict[str, str]:
    if bad := [item for item in items or () if "=" not in item]:
        raise CheckpointError(f"{flag} takes {form}, not '{bad[0]}'.")
    return dict(item.split("=", 1) for item in items or ())


def _literal(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def options(flags: dict[str, Any]) -> dict[str, Any]:
    """The Python API's keyword arguments."""
    found = {key: value for key, value in flags.items() if value is not None and key != "quiet"}
    for flag, key in (
        ("no_check_crc", "check_crc"),
        ("no_fsync", "fsync"),
        ("no_lock", "lock"),
        ("alone", "distributed"),
    ):
        if flag in found:
            found[key] = not found.pop(flag)
    if given := pairs(found.pop("arg", None), "--arg", "KEY=VALUE"):
        found["args"] = {key.lstrip("-").replace("-", "_"): _literal(value) for key, value in given.items()}
    if "memory" in found:
        found["memory"] = parse_size(found["memory"], "--memory")
    if "padded_vocab_size" in found:
        found["padded_vocab_size"] = _literal(found["padded_vocab_size"])
    if (parts := found.get("pipeline_parts")) is not None:
        if not re.fullmatch(r"\[?\s*\d{1,6}(\s*,\s*\d{1,6})+\s*\]?", parts):
            raise CheckpointError(f"--pipeline-parts takes numbers such as 0,5,11, not '{parts}'.")
        found["pipeline_parts"] = list(map(int, re.findall(r"\d+", parts)))
    if "group_settings" in found:
        groups = found["group_settings"] = _literal(found["group_settings"])
        if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
            raise CheckpointError("""--group-settings takes a JSON list, such as '[{"lr": 1e-4}, {"lr": 1e-4}]'.""")
    return found

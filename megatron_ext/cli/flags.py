"""The flags that several commands share, and the parsers of their values."""

import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Option

from megatron_ext.core.errors import CheckpointError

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
    "overwrite": _switch("Running", "--overwrite", "Replace an earlier result of the same kind in DST."),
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
    if found and (found[2] or found[1].isdigit()):  # a fraction of a byte is a forgotten unit
        power = " kmgt".index((found[2] or " ").lower())
        size = int(float(found[1]) * (1024 if found[3] else 1000) ** power)
        if size >= 1:
            return size
    raise CheckpointError(f"{flag} takes a size such as 500MB or 2GiB, not '{text}'.")


def pairs(items: list[str] | None, flag: str, form: str) -> dict[str, str]:
    """The values of a repeated KEY=VALUE flag."""
    if bad := [item for item in items or () if "=" not in item]:
        raise CheckpointError(f"{flag} takes {form}, not '{bad[0]}'.")
    values: dict[str, str] = {}
    for item in items or ():
        key, value = (part.strip() for part in item.split("=", 1))
        if "=" in value and "," in value:
            raise CheckpointError(f"{flag} takes one {form}, not '{item}'. Repeat the flag for each.")
        if values.setdefault(key, value) != value:
            raise CheckpointError(f"{flag} gives '{key}' both '{values[key]}' and '{value}'. Give it once.")
    return values


def _padded_vocab_size(text: str) -> int | str:
    word = text.strip().lower()
    if word == "keep":
        return word
    if not re.fullmatch(r"[0-9]{1,12}", word):
        raise CheckpointError(f"--padded-vocab-size takes a number of rows or 'keep', not '{text}'.")
    return int(word)


def _one_group(entries: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in entries]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise CheckpointError(f"--group-settings has '{twice[0]}' twice in one group. Give each group its own braces.")
    return dict(entries)


def _group_settings(text: str) -> list[dict[str, Any]]:
    try:
        groups = json.loads(text, object_pairs_hook=_one_group)
    except (ValueError, RecursionError):
        groups = None
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        raise CheckpointError("""--group-settings takes a JSON list, such as '[{"lr": 1e-4}, {"lr": 1e-4}]'.""")
    return groups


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
        found["args"] = given
    if "memory" in found:
        found["memory"] = parse_size(found["memory"], "--memory")
    if "padded_vocab_size" in found:
        found["padded_vocab_size"] = _padded_vocab_size(found["padded_vocab_size"])
    if (parts := found.get("pipeline_parts")) is not None:
        if not re.fullmatch(r"\[?\s*\d{1,6}(\s*,\s*\d{1,6})+\s*\]?", parts):
            raise CheckpointError(f"--pipeline-parts takes numbers such as 0,5,11, not '{parts}'.")
        found["pipeline_parts"] = list(map(int, re.findall(r"\d+", parts)))
    if "group_settings" in found:
        found["group_settings"] = _group_settings(found["group_settings"])
    return found

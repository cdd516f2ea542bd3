"""The commands that take the arguments of upstream's scripts. Each turns them into those of megatron-ckpt."""

from __future__ import annotations

from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from typing import Any

import typer

from megatron_ext.cli.main import app, main
from megatron_ext.commands.arguments import local_path
from megatron_ext.core.errors import CheckpointError
from megatron_ext.storage import folders
from megatron_ext.trainers import model_folder

_DEGREES = ("tp", "pp", "dp")


class _PassOn(Action):
    """Keeps a flag and its value for megatron-ckpt."""

    def __call__(self, parser: ArgumentParser, given: Namespace, value: Any, flag: str | None = None) -> None:
        given.passed_on = [*given.passed_on, f"{self.option_strings[0]}={value}"]


def _flags_with_values(command: str) -> list[str]:
    group: Any = typer.main.get_command(app)
    flags = []
    for parameter in group.commands[command].params:
        if parameter.param_type_name == "option" and not parameter.is_flag:
            flags.append(parameter.opts[0])
    return flags


def _parser_for(command: str, description: str | None) -> ArgumentParser:
    """A parser for a script that stands for one of megatron-ckpt's commands.

    It knows which of the command's flags take a value, or it would take that value for a folder.
    """
    parser = ArgumentParser(
        description=description,
        epilog=f"Any other flag goes to 'megatron-ckpt {command}'.",
        allow_abbrev=False,
        conflict_handler="resolve",
    )
    parser.set_defaults(passed_on=[])
    for flag in _flags_with_values(command):
        with_underscores = "--" + flag.removeprefix("--").replace("-", "_")
        spellings = dict.fromkeys([flag, with_underscores])
        parser.add_argument(*spellings, action=_PassOn, dest="passed_on", default=SUPPRESS, help=SUPPRESS)
    return parser


def _parse(parser: ArgumentParser) -> tuple[Namespace, list[str]]:
    """The script's own arguments, and the words that go to the command."""
    given, unknown = parser.parse_known_args()
    return given, [*given.passed_on, *unknown]


def _add_folders(parser: ArgumentParser) -> None:
    """Adds upstream's names for SRC and DST."""
    parser.add_argument("--input_folder", "--input", required=True)
    parser.add_argument("--output_folder", "--output", required=True)


def _add_degrees(parser: ArgumentParser) -> None:
    """Adds --target_tp, --target_pp and --target_dp."""
    for degree in _DEGREES:
        parser.add_argument(f"--target_{degree}", type=int)


def _degree_flags(given: Namespace) -> list[object]:
    """megatron-ckpt's flags for the degrees that the script was given."""
    words: list[object] = []
    for degree in _DEGREES:
        value = getattr(given, f"target_{degree}")
        if value is not None:
            words += [f"--{degree}", value]
    return words


def _holds_weights(target: str) -> bool:
    """Whether --overwrite would let an export replace anything in the folder."""
    try:
        folder = local_path(target, "DST")
        return folders.is_folder(folder) and model_folder.exported_model(()).is_in(folder)
    except CheckpointError:  # the command refuses it again, with its usual exit status
        return True


def _run(*words: object) -> None:
    """Runs megatron-ckpt, and exits with its status."""
    main([str(word) for word in words])


def _run_with_degrees(command: str, description: str | None) -> None:
    """A whole script that takes upstream's folders and target degrees."""
    parser = _parser_for(command, description)
    _add_folders(parser)
    _add_degrees(parser)
    given, passed_on = _parse(parser)
    _run(command, given.input_folder, given.output_folder, *_degree_flags(given), *passed_on)


def deepspeed_to_deepspeed() -> None:
    """Reshapes a checkpoint, with the arguments of the script in Megatron-DeepSpeed. Any degree may grow or shrink."""
    _run_with_degrees("reshape", deepspeed_to_deepspeed.__doc__)


def ds_to_universal() -> None:
    """Converts a checkpoint to universal, with the arguments of DeepSpeed's script. Old saves work too."""
    parser = _parser_for("to-universal", ds_to_universal.__doc__)
    _add_folders(parser)
    parser.add_argument("--num_extract_workers", type=int, default=0, help="the larger of the two is --workers")
    parser.add_argument("--num_merge_workers", type=int, default=0)
    parser.add_argument("--keep_temp_folder", action="store_true", help="no effect: there is none")
    parser.add_argument("--no_strict", action="store_true", help="no effect: a pattern may match nothing")
    parser.add_argument("--inject_missing_state", action="store_true", help="no effect: it is always rebuilt")
    given, passed_on = _parse(parser)

    flags: list[object] = []
    workers = max(given.num_extract_workers, given.num_merge_workers)
    if workers:
        flags += ["--workers", workers]
    _run("to-universal", given.input_folder, given.output_folder, *flags, *passed_on)


def zero_to_fp32() -> None:
    """Writes the whole fp32 state_dict of a ZeRO checkpoint, with the arguments of DeepSpeed's script."""
    parser = _parser_for("export", zero_to_fp32.__doc__)
    parser.add_argument("checkpoint_dir")
    parser.add_argument("output_dir")
    parser.add_argument("--max_shard_size", default="5GB")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors, not torch files")
    parser.add_argument("-t", "--tag")
    parser.add_argument("--exclude_frozen_parameters", action="store_true")
    parser.add_argument("-d", "--debug", action="store_true", help="no effect")
    given, passed_on = _parse(parser)

    file_format = "safetensors" if given.safe_serialization else "torch"
    flags = ["--max-shard-size", given.max_shard_size, "--format", file_format]
    if given.tag is not None:
        flags += ["--tag", given.tag]
    if given.exclude_frozen_parameters:
        flags.append("--exclude-frozen")
    if not _holds_weights(given.output_dir):  # it may hold a config and a tokenizer
        flags.append("--overwrite")
    _run("export", given.checkpoint_dir, given.output_dir, *flags, *passed_on)


def deepspeed_to_transformers() -> None:
    """Writes a folder for from_pretrained, with the arguments of the script in Megatron-DeepSpeed."""
    parser = _parser_for("export", deepspeed_to_transformers.__doc__)
    _add_folders(parser)
    parser.add_argument("--target_tp", type=int, choices=[1], help="a transformers model is not sharded")
    parser.add_argument("--target_pp", type=int, choices=[1])
    parser.add_argument("--for_release", action="store_true", help="no effect: no counters are exported")
    given, passed_on = _parse(parser)
    _run("export", given.input_folder, given.output_folder, "--format", "hf", *passed_on)


def hf_to_deepspeed() -> None:
    """Writes a transformers model, from a folder or the hub, as a checkpoint to fine-tune from."""
    _run_with_degrees("import", hf_to_deepspeed.__doc__)

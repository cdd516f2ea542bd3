"""What the scripts in tools/checkpoint share. Each only turns its arguments into those of megatron-ckpt."""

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


def parser_for(command: str, description: str | None) -> ArgumentParser:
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


def parse(parser: ArgumentParser) -> tuple[Namespace, list[str]]:
    """The script's own arguments, and the words that go to the command."""
    given, unknown = parser.parse_known_args()
    return given, [*given.passed_on, *unknown]


def add_folders(parser: ArgumentParser) -> None:
    """Adds upstream's names for SRC and DST."""
    parser.add_argument("--input_folder", "--input", required=True)
    parser.add_argument("--output_folder", "--output", required=True)


def add_degrees(parser: ArgumentParser) -> None:
    """Adds --target_tp, --target_pp and --target_dp."""
    for degree in _DEGREES:
        parser.add_argument(f"--target_{degree}", type=int)


def degree_flags(given: Namespace) -> list[object]:
    """megatron-ckpt's flags for the degrees that the script was given."""
    words: list[object] = []
    for degree in _DEGREES:
        value = getattr(given, f"target_{degree}")
        if value is not None:
            words += [f"--{degree}", value]
    return words


def holds_weights(target: str) -> bool:
    """Whether --overwrite would let an export replace anything in the folder."""
    try:
        folder = local_path(target, "DST")
        return folders.is_folder(folder) and model_folder.exported_model(()).is_in(folder)
    except CheckpointError:  # the command refuses it again, with its usual exit status
        return True


def run(*words: object) -> None:
    """Runs megatron-ckpt, and exits with its status."""
    main([str(word) for word in words])

"""What the scripts in tools/checkpoint share. Each only turns its arguments into those of megatron-ckpt."""

from __future__ import annotations

from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from typing import Any

import typer

from megatron_ext.cli.main import app, main
from megatron_ext.commands.arguments import local_path
from megatron_ext.core.errors import CheckpointError
from megatron_ext.trainers import model_folder

_DEGREES = ("tp", "pp", "dp")


class _PassOn(Action):
    def __call__(self, parser: ArgumentParser, given: Namespace, value: Any, flag: str | None = None) -> None:
        given.passed_on = [*given.passed_on, f"{self.option_strings[0]}={value}"]


def parser(description: str | None, command: str) -> ArgumentParser:
    """It knows which flags of the command take a value, or it would take that value for a folder."""
    epilog = f"Any other flag goes to 'megatron-ckpt {command}'."
    result = ArgumentParser(description=description, epilog=epilog, allow_abbrev=False, conflict_handler="resolve")
    result.set_defaults(passed_on=[])
    commands: Any = typer.main.get_command(app)
    for option in commands.commands[command].params:
        if option.param_type_name == "option" and not option.is_flag:
            name = option.opts[0]
            spellings = dict.fromkeys([name, "--" + name.removeprefix("--").replace("-", "_")])
            result.add_argument(*spellings, action=_PassOn, dest="passed_on", default=SUPPRESS, help=SUPPRESS)
    return result


def parse(with_parser: ArgumentParser) -> tuple[Namespace, list[str]]:
    """The script's own arguments, and those for the command."""
    given, unknown = with_parser.parse_known_args()
    return given, [*given.passed_on, *unknown]


def add_folders(to: ArgumentParser) -> None:
    to.add_argument("--input_folder", "--input", required=True)
    to.add_argument("--output_folder", "--output", required=True)


def add_degrees(to: ArgumentParser) -> None:
    for degree in _DEGREES:
        to.add_argument(f"--target_{degree}", type=int)


def flag(name: str, value: object) -> list[object]:
    return [] if value is None else [name, value]


def degrees(given: Namespace) -> list[object]:
    return [word for degree in _DEGREES for word in flag(f"--{degree}", getattr(given, f"target_{degree}"))]


def holds_weights(target: str) -> bool:
    """Whether --overwrite would let an export replace anything in the folder."""
    try:
        folder = local_path(target, "DST")
        return folder.is_dir() and model_folder.exported_model(()).is_in(folder)
    except CheckpointError:  # the command refuses it again, with its usual exit status
        return True


def run(*arguments: object) -> None:
    main(list(map(str, arguments)))

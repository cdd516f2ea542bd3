"""What the scripts in tools/checkpoint share. Each only turns its arguments into those of megatron-ckpt."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from megatron_ext.cli.main import main

_DEGREES = ("tp", "pp", "dp")


def parser(description: str | None, command: str) -> ArgumentParser:
    epilog = f"Any other flag goes to 'megatron-ckpt {command}'."
    return ArgumentParser(description=description, epilog=epilog, allow_abbrev=False)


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


def holds_weights(folder: Path) -> bool:
    return any(folder.glob("*model*.safetensors*")) or any(folder.glob("*model*.bin*"))


def run(*arguments: object) -> None:
    main(list(map(str, arguments)))

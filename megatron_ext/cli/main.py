"""megatron-ckpt."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import megatron_ext
from megatron_ext.cli import messages, progress, running
from megatron_ext.cli.flags import MERGE, QKV, READ, RUN, TARGET, options, shared

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Source = Annotated[Path, Argument(metavar="SRC", help="A save directory or a tag folder.", show_default=False)]
Saved = Annotated[Path, Argument(metavar="CKPT", help="A save directory or a tag folder.", show_default=False)]
SaveDirectory = Annotated[Path, Argument(metavar="DST", help="The save directory to write.", show_default=False)]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _version(wanted: bool) -> None:
    if wanted:
        messages.say(f"megatron-ext {megatron_ext.__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[bool, Option("--version", callback=_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    """Reshape, convert, edit and verify DeepSpeed checkpoints, on a CPU."""


@app.command()
@shared(READ)
def inspect(
    checkpoint: Saved,
    json: Json = False,
    gpus: Annotated[int | None, Option(help="List the topologies that fit this many GPUs.")] = None,
    **flags: Any,
) -> None:
    """Show what a checkpoint is, which degrees it allows, and anything odd."""
    (messages.as_json if json else messages.report)(megatron_ext.inspect(checkpoint, gpus=gpus, **options(flags)))


@app.command()
@shared(TARGET, READ, MERGE, RUN)
def reshape(source: Source, target: SaveDirectory, **flags: Any) -> None:
    """Write an ordinary checkpoint for another TP, PP, DP, EP, ZeRO stage or DeepSpeed release."""
    running.write(megatron_ext.reshape, source, target, quiet=flags["quiet"], **options(flags))


@app.command("to-universal")
@shared(QKV, READ, MERGE, RUN)
def to_universal(
    source: Source,
    target: Annotated[Path, Argument(metavar="DST", help="The tag folder to write.", show_default=False)],
    trim_vocab: Annotated[bool, Option("--trim-vocab", help="Hide the padding rows, as DeepSpeed does.")] = False,
    **flags: Any,
) -> None:
    """Write a universal checkpoint, and latest_universal beside it."""
    running.write(
        megatron_ext.to_universal, source, target, trim_vocab=trim_vocab, quiet=flags["quiet"], **options(flags)
    )


@app.command()
@shared(READ)
def diff(
    a: Path,
    b: Path,
    weights_only: Annotated[bool, Option("--weights-only", help="Leave out optimizer and run state.")] = False,
    tag_b: Annotated[str | None, Option(help="The tag in B. --tag is the one in A.")] = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Compare tensors and run state across topologies and formats. Exits with 1 if they differ."""
    with progress.shown("comparing") as report:
        found = megatron_ext.diff(a, b, weights_only=weights_only, tag_b=tag_b, progress=report, **options(flags))
    if json:
        messages.as_json(found)
    else:
        messages.comparison(found, weights_only)
    raise typer.Exit(0 if found.same else 1)


@app.command()
def demo(keep: Annotated[Path | None, Option(help="Keep the result in this folder.")] = None) -> None:
    """Grow a bundled BLOOM checkpoint from TP2 PP2 to TP4 PP3, and show that nothing changed."""
    from megatron_ext.cli.demo import run

    raise typer.Exit(0 if run(keep) else 1)


def main() -> None:
    running.guarded(lambda: app(prog_name="megatron-ckpt"))

"""megatron-ckpt. Each command passes its flags to the Python function of the same name, and prints the result.

The flags are declared in options/keywords.py. Only those that the Python API lacks stand here.
"""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import megatron_ext
from megatron_ext.cli import messages, progress, running
from megatron_ext.cli.flags import keywords, with_flags
from megatron_ext.options import (
    AverageOptions,
    ConvertOptions,
    DiffOptions,
    EditOptions,
    ExportOptions,
    ImportOptions,
    InspectOptions,
    ReadOptions,
    ReshapeOptions,
    UniversalOptions,
)
from megatron_ext.options.declaration import RUNNING

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda word: word.replace("_", "-"),  # DeepSpeed's own flags have underscores
    },
)

Source = Annotated[Path, Argument(metavar="SRC", help="A save directory or a tag folder.", show_default=False)]
Saved = Annotated[Path, Argument(metavar="CKPT", help="A save directory or a tag folder.", show_default=False)]
Model = Annotated[str, Argument(metavar="MODEL", help="A folder, or a name on the hub.", show_default=False)]
SaveDirectory = Annotated[Path, Argument(metavar="DST", help="The save directory to write.", show_default=False)]
TagFolder = Annotated[Path, Argument(metavar="DST", help="The tag folder to write.", show_default=False)]
ModelFolder = Annotated[Path, Argument(metavar="DST", help="The folder to write.", show_default=False)]
Several = Annotated[list[Path], Argument(metavar="CKPT...", help="Checkpoints of one model.", show_default=False)]
Run = Annotated[Path, Argument(metavar="RUN", help="The folder into which a job saves.", show_default=False)]
LastGood = Annotated[bool, Option("--last-good", help="Print only the path of the newest that passes verify.")]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Draw layers against steps, as PNG, SVG or PDF.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress.", rich_help_panel=RUNNING, show_default=False)]


def _print_version(wanted: bool) -> None:
    if wanted:
        messages.say(f"megatron-ext {megatron_ext.__version__}")
        raise typer.Exit


Version = Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]


@app.callback()
def _top(version: Version = False) -> None:
    """Reshape, convert, edit and verify training checkpoints, on a CPU."""


@app.command()
@with_flags(InspectOptions)
def inspect(checkpoint: Saved, json: Json = False, **given: Any) -> None:
    """Show what a checkpoint is, which degrees it allows, and anything odd."""
    report = megatron_ext.inspect(checkpoint, **keywords(given, InspectOptions))
    if json:
        messages.as_json(report)
    else:
        messages.show(report)


@app.command()
@with_flags(ReshapeOptions)
def reshape(source: Source, target: SaveDirectory, *, quiet: Quiet = False, **given: Any) -> None:
    """Write a checkpoint for the same trainer at another TP, PP, VPP, DP, EP, ZeRO stage or DeepSpeed release."""
    running.write(megatron_ext.reshape, source, target, quiet=quiet, **keywords(given, ReshapeOptions))


@app.command()
@with_flags(ConvertOptions)
def convert(source: Source, target: ModelFolder, *, quiet: Quiet = False, **given: Any) -> None:
    """Write a run for another trainer, with its optimizer state."""
    running.write(megatron_ext.convert, source, target, quiet=quiet, **keywords(given, ConvertOptions))


@app.command("to-universal")
@with_flags(UniversalOptions)
def to_universal(source: Source, target: TagFolder, *, quiet: Quiet = False, **given: Any) -> None:
    """Write a universal checkpoint, and latest_universal beside it."""
    running.write(megatron_ext.to_universal, source, target, quiet=quiet, **keywords(given, UniversalOptions))


@app.command()
@with_flags(ExportOptions)
def export(source: Source, target: ModelFolder, *, quiet: Quiet = False, **given: Any) -> None:
    """Write the whole model as a state_dict, or as a folder for transformers."""
    running.write(megatron_ext.export, source, target, quiet=quiet, **keywords(given, ExportOptions))


@app.command("import")
@with_flags(ImportOptions)
def import_model(model: Model, target: SaveDirectory, *, quiet: Quiet = False, **given: Any) -> None:
    """Write a transformers model as a checkpoint to fine-tune from."""
    running.write(megatron_ext.import_model, model, target, quiet=quiet, **keywords(given, ImportOptions))


@app.command()
@with_flags(EditOptions)
def edit(source: Source, target: SaveDirectory, *, quiet: Quiet = False, **given: Any) -> None:
    """Change tensors, names, moments, the step or what is frozen. Reshapes in the same pass if asked."""
    if given["reset_moments"] and given["reset_moments_of"]:
        raise megatron_ext.CheckpointError("--reset-moments resets all. Give it or --reset-moments-of, not both.")
    running.write(megatron_ext.edit, source, target, quiet=quiet, **keywords(given, EditOptions))


@app.command()
@with_flags(ReadOptions)
def verify(checkpoint: Saved, json: Json = False, **given: Any) -> None:
    """Read every byte, and name whatever is missing, damaged or inconsistent. Exits with 1 if anything is."""
    with progress.shown("verifying") as report_progress:
        verdict = megatron_ext.verify(checkpoint, progress=report_progress, **keywords(given, ReadOptions))
    if json:
        messages.as_json(verdict)
    else:
        messages.show(verdict)
    if not verdict.ok:
        raise typer.Exit(1)


@app.command()
@with_flags(DiffOptions)
def diff(a: Path, b: Path, *, json: Json = False, **given: Any) -> None:
    """Compare tensors and run state across topologies and formats. Exits with 1 if they differ."""
    with progress.shown("comparing") as report_progress:
        comparison = megatron_ext.diff(a, b, progress=report_progress, **keywords(given, DiffOptions))
    if json:
        messages.as_json(comparison)
    else:
        messages.show(comparison)
    if not comparison.same:
        raise typer.Exit(1)


@app.command("list")
@with_flags(ReadOptions)
def list_checkpoints(run: Run, json: Json = False, last_good: LastGood = False, **given: Any) -> None:
    """List a run's checkpoints, and say which are complete."""
    options = keywords(given, ReadOptions)
    if json and last_good:
        raise megatron_ext.CheckpointError("--last-good prints one path. Give it or --json, not both.")
    if not last_good:
        with progress.shown("listing") as report_progress:
            listing = megatron_ext.list_checkpoints(run, progress=report_progress, **options)
        (messages.as_json if json else messages.show)(listing)
        return

    with progress.shown("verifying") as report_progress:
        path = megatron_ext.last_good(run, progress=report_progress, notify=messages.warn, **options)
    if path is None:
        messages.fail("The run has no checkpoint that passes verify.")
        raise typer.Exit(1)
    messages.as_path(path)


@app.command()
@with_flags(ReadOptions)
def stats(checkpoints: Several, json: Json = False, plot: Plot = None, **given: Any) -> None:
    """Show the size of weights, moments and updates, how they moved, and which tensors stand out."""
    if plot:
        from megatron_ext.commands.plot import checked_path

        checked_path(plot)
    with progress.shown("reading") as report_progress:
        found = megatron_ext.stats(checkpoints, progress=report_progress, **keywords(given, ReadOptions))
    (messages.as_json if json else messages.show)(found)
    if plot:
        found.plot(plot)


@app.command()
@with_flags(AverageOptions)
def average(sources: Several, target: ModelFolder, *, quiet: Quiet = False, **given: Any) -> None:
    """Write the mean of several checkpoints, as a model or as a checkpoint to resume from."""
    running.write(megatron_ext.average, sources, target, quiet=quiet, **keywords(given, AverageOptions))


@app.command()
def demo(keep: Annotated[Path | None, Option(help="Keep the grown checkpoint in this folder.")] = None) -> None:
    """Take a bundled run to Megatron-Core and FSDP, grow another to TP4 PP3, and show that nothing changed."""
    from megatron_ext.cli.demo import run

    if not run(keep):
        raise typer.Exit(1)


def main(arguments: list[str] | None = None) -> None:
    """Runs one command, by default the one in sys.argv, and exits with its status."""
    messages.escape_what_cannot_be_shown()
    running.guarded(lambda: app(arguments, prog_name="megatron-ckpt"))

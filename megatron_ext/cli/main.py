"""megatron-ckpt."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import megatron_ext
from megatron_ext.cli import messages, progress, running
from megatron_ext.cli.flags import DEGREES, MERGE, QKV, READ, RUN, TARGET, options, pairs, parse_size, shared

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Source = Annotated[Path, Argument(metavar="SRC", help="A save directory or a tag folder.", show_default=False)]
Saved = Annotated[Path, Argument(metavar="CKPT", help="A save directory or a tag folder.", show_default=False)]
SaveDirectory = Annotated[Path, Argument(metavar="DST", help="The save directory to write.", show_default=False)]
Rename = Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Replace the prefix OLD of names with NEW.")]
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
    tp: Annotated[int | None, Option(help="The TP that the job will load at.", show_default=False)] = None,
    ep: Annotated[int | None, Option(help="The EP that the job will load at.", show_default=False)] = None,
    trim_vocab: Annotated[bool, Option("--trim-vocab", help="Keep only the padding rows that --tp needs.")] = False,
    **flags: Any,
) -> None:
    """Write a universal checkpoint, and latest_universal beside it."""
    own = {"tp": tp, "ep": ep, "trim_vocab": trim_vocab}
    running.write(megatron_ext.to_universal, source, target, quiet=flags["quiet"], **options(flags | own))


@app.command()
@shared(READ, MERGE, RUN)
def export(
    source: Source,
    target: Annotated[Path, Argument(metavar="DST", help="The folder to write.", show_default=False)],
    format: Annotated[str, Option(metavar="safetensors|torch|hf", help="hf is for from_pretrained.")] = "safetensors",
    dtype: Annotated[str, Option(metavar="float32|bfloat16|float16")] = "float32",
    max_shard_size: Annotated[str, Option(metavar="SIZE")] = "5GB",
    strip_prefix: Annotated[list[str] | None, Option(metavar="PREFIX", help="Take it off the names.")] = None,
    rename: Rename = None,
    base: Annotated[str | None, Option(metavar="MODEL", help="Take weights that were never saved from it.")] = None,
    allow_missing: Annotated[bool, Option("--allow-missing", help="Go on without those weights.")] = False,
    exclude_frozen: Annotated[bool, Option("--exclude-frozen", help="Leave out frozen parameters.")] = False,
    tokenizer: Annotated[str | None, Option(metavar="PATH", help="Copy this tokenizer along (hf).")] = None,
    config: Annotated[str | None, Option(metavar="PATH", help="The config.json to start from (hf).")] = None,
    **flags: Any,
) -> None:
    """Write the whole model as a state_dict, or as a folder for transformers."""
    own = {
        "format": format,
        "dtype": dtype,
        "max_shard_size": parse_size(max_shard_size, "--max-shard-size"),
        "strip_prefix": strip_prefix,
        "rename_prefix": pairs(rename, "--rename", "OLD=NEW"),
        "base": base,
        "allow_missing": allow_missing,
        "exclude_frozen": exclude_frozen,
        "tokenizer": tokenizer,
        "config": config,
    }
    running.write(megatron_ext.export, source, target, quiet=flags["quiet"], **options(flags | own))


@app.command("import")
@shared(DEGREES, QKV, {"no_check_crc": READ["no_check_crc"]}, RUN)
def import_model(
    model: Annotated[str, Argument(metavar="MODEL", help="A folder, or a name on the hub.", show_default=False)],
    target: SaveDirectory,
    trainer: Annotated[
        str | None, Option(metavar="deepspeedai|bigscience|neox", help="By default the family's own.")
    ] = None,
    dtype: Annotated[str | None, Option(metavar="float32|bfloat16|float16", help="By default the model's own.")] = None,
    add_zero_biases: Annotated[bool, Option("--add-zero-biases", help="Where the trainer needs all or none.")] = False,
    **flags: Any,
) -> None:
    """Write a transformers model as a checkpoint to fine-tune from."""
    own = {"trainer": trainer, "dtype": dtype, "add_zero_biases": add_zero_biases}
    running.write(megatron_ext.import_model, model, target, quiet=flags["quiet"], **options(flags | own))


@app.command()
@shared(TARGET, READ, MERGE, RUN)
def edit(
    source: Source,
    target: SaveDirectory,
    replace: Annotated[list[Path] | None, Option(metavar="FILE", help="Take its tensors in place of ours.")] = None,
    freeze: Annotated[list[str] | None, Option(metavar="PATTERN", help="Drop their masters and moments.")] = None,
    unfreeze: Annotated[list[str] | None, Option(metavar="PATTERN", help="Give them masters and moments.")] = None,
    into_group: Annotated[int | None, Option(help="The optimizer group that unfrozen parameters join.")] = None,
    reset_moments: Annotated[bool, Option("--reset-moments", help="Set all moments to zero.")] = False,
    reset_moments_of: Annotated[list[str] | None, Option(metavar="PATTERN", help="Set only theirs to zero.")] = None,
    reset_step: Annotated[bool, Option("--reset-step", help="Set every step and sample count to zero.")] = False,
    drop: Annotated[list[str] | None, Option(metavar="PATTERN", help="Leave these tensors out.")] = None,
    rename: Rename = None,
    **flags: Any,
) -> None:
    """Change tensors, names, moments, the step or what is frozen. Reshapes in the same pass if asked."""
    if reset_moments and reset_moments_of:
        raise megatron_ext.CheckpointError("--reset-moments resets all. Give it or --reset-moments-of, not both.")
    own = {
        "replace": replace,
        "freeze": freeze,
        "unfreeze": unfreeze,
        "into_group": into_group,
        "reset_moments": reset_moments or reset_moments_of,
        "reset_step": reset_step,
        "drop": drop,
        "rename_prefix": pairs(rename, "--rename", "OLD=NEW"),
    }
    running.write(megatron_ext.edit, source, target, quiet=flags["quiet"], **options(flags | own))


@app.command()
@shared(READ)
def verify(checkpoint: Saved, json: Json = False, **flags: Any) -> None:
    """Read every byte, and name whatever is missing, damaged or inconsistent. Exits with 1 if anything is."""
    with progress.shown("verifying") as report:
        found = megatron_ext.verify(checkpoint, progress=report, **options(flags))
    (messages.as_json if json else messages.verdict)(found)
    raise typer.Exit(0 if found.ok else 1)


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
        messages.comparison(found)
    raise typer.Exit(0 if found.same else 1)


@app.command()
def demo(keep: Annotated[Path | None, Option(help="Keep the result in this folder.")] = None) -> None:
    """Grow a bundled BLOOM checkpoint from TP2 PP2 to TP4 PP3, and show that nothing changed."""
    from megatron_ext.cli.demo import run

    raise typer.Exit(0 if run(keep) else 1)


def main(arguments: list[str] | None = None) -> None:
    running.guarded(lambda: app(arguments, prog_name="megatron-ckpt"))

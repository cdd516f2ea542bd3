"""Runs each command on a small and a large checkpoint, to show how its cost grows with tensors, ranks and layers."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

OURS = (sys.executable, "-m", "megatron_ext")
DOUBLE = (
    "import sys; from megatron_ext import edit; edit(*sys.argv[1:], function=lambda _, array: 2 * array, fsync=False)"
)


class Cost(NamedTuple):
    cpu_seconds: float
    megabytes: float


def cost(*command: object) -> Cost:
    words = list(map(str, command))
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        assert child.stdout
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{' '.join(words)} failed:\n{output.decode()[-3000:]}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


class Table:
    def __init__(self, work: Path, rounds: int) -> None:
        self.work = work
        self.out = work / "out"
        self.rounds = rounds

    def source(self, kind: str, *sizes: int) -> Path:
        """What shapes.py makes of these sizes."""
        folder = self.work / "-".join(map(str, (kind, *sizes)))
        if not folder.exists():
            cost(sys.executable, Path(__file__).with_name("shapes.py"), folder, kind, *sizes)
        return folder

    def imported(self, model: Path) -> Path:
        folder = model.with_name(f"{model.name}-imported")
        if not folder.exists():
            cost(*OURS, "import", model, folder)
        return folder

    def row(self, title: str, *commands: list[object]) -> None:
        """The least cost of each command over the rounds."""
        least = []
        for command in commands:
            costs = []
            for _ in range(self.rounds):
                costs.append(cost(*command))
                shutil.rmtree(self.out, ignore_errors=True)
            least.append(min(costs))
        seconds = " to ".join(f"{each.cpu_seconds:.1f}" for each in least)
        megabytes = " to ".join(f"{each.megabytes:.0f}" for each in least)
        print(f"| {title} | {seconds} | {megabytes} |", flush=True)

    def reading(self, command: str, what: str, *sources: Path) -> None:
        self.row(f"`{command}`, {what}", *([*OURS, command, source] for source in sources))

    def writing(self, command: str, what: str, *sources: Path) -> None:
        name, *flags = command.split()
        self.row(f"`{command}`, {what}", *([*OURS, name, source, self.out, "--no-fsync", *flags] for source in sources))


def _ranks(table: Table) -> None:
    few, many = (table.source("stage_3", 1000, ranks) for ranks in (8, 128))
    what = "1,000 tensors on 8 to 128 ranks"
    table.reading("inspect", what, few, many)
    table.reading("verify", what, few, many)
    table.writing("export", what, few, many)
    table.writing("reshape --dp 4", what, few, many)
    reshape = [*OURS, "reshape", few, table.out, "--no-fsync", "--dp"]
    table.row("`reshape` of 1,000 tensors to 8 and to 128 ranks", [*reshape, 8], [*reshape, 128])
    table.writing("reshape --dp 256 --dry-run", "50,000 tensors on 256 ranks", table.source("stage_3", 50_000, 256))


def _tensors(table: Table) -> None:
    sources = [table.source("stage_3", tensors, 2) for tensors in (4000, 16_000)]
    what = "4,000 to 16,000 tensors"
    table.reading("verify", what, *sources)
    table.row(f"`edit(function=)`, {what}", *([sys.executable, "-c", DOUBLE, source, table.out] for source in sources))
    table.reading("inspect", "140,000 tensors", table.source("stage_3", 140_000, 2))
    table.reading("inspect", "69,120 frozen tensors", table.source("stage_3", 1000, 2, 69_120))


def _layers_and_widths(table: Table) -> None:
    deep = [table.imported(table.source("gpt2", layers, 16)) for layers in (60, 240)]
    table.reading("inspect", "60 to 240 layers", *deep)
    wide = [table.source("gpt2", 1, width) for width in (1600, 4800)]
    what = "a GPT-2 layer of width 1,600 to 4,800"
    table.writing("import", what, *wide)
    table.writing("export --format hf", what, *map(table.imported, wide))
    matrices = [table.source("transposed", width) for width in (2160, 6480)]
    table.reading("verify", "a transposed matrix of 19 to 168 MB", *matrices)


def run(work: Path, rounds: int) -> None:
    """Prints the table."""
    table = Table(work, rounds)
    print("\n| Command, from small to large | CPU, s | Peak, MB |\n|---|--:|--:|")
    _ranks(table)
    _tensors(table)
    _layers_and_widths(table)

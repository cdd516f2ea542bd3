"""Times megatron-ckpt beside cp -r and DeepSpeed's own scripts, and prints tables. docs/benchmarks.md has the method.

This process imports nothing large, because a child's peak memory starts from its parent's.
"""

from __future__ import annotations

import argparse
import compileall
import importlib.util
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import growth

Command = Sequence[object]
OURS = (sys.executable, "-m", "megatron_ext")
GROW = ("--tp", 4, "--pp", 4, "--dp", 2)
ENVIRONMENT = {**os.environ, "DS_ACCELERATOR": "cpu"}


def installed(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        sys.exit(f"The benchmark needs {package}. Install tests/requirements.txt.")
    return Path(spec.origin).parent


def measure(command: Command) -> tuple[float, float]:
    """Seconds, and the MB of its largest process."""
    started = time.perf_counter()
    words = list(map(str, command))
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=ENVIRONMENT) as child:
        assert child.stdout
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{' '.join(words)} failed:\n{output.decode()[-3000:]}")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def evict(folder: Path) -> None:
    for path in files(folder):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder: Path) -> None:
    buffer = bytearray(1 << 20)
    for path in files(folder):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


class Bench:
    def __init__(self, work: Path, rounds: int) -> None:
        self.work, self.out, self.rounds = work, work / "out", rounds
        self.warms_up = True

    def source(self, model: str, sparse: bool = False) -> Path:
        save = self.work / f"{model}{'-sparse' * sparse}"
        if not (save / "latest").exists():
            shutil.rmtree(save, ignore_errors=True)
            measure([sys.executable, Path(__file__).with_name("generate.py"), model, save, *["--sparse"] * sparse])
        return save / (save / "latest").read_text()

    def table(
        self, title: str, source: Path, commands: dict[str, Command], prepare: Callable[[Path], None] = warm
    ) -> None:
        """The commands take turns, so that a busy spell of the machine hits them all. The first is the yardstick."""
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}

        def run(command: Command) -> tuple[float, float]:
            shutil.rmtree(self.out, ignore_errors=True)
            self.out.mkdir()
            os.sync()
            prepare(source)
            return measure(command)

        for _ in range(self.rounds):
            for name, command in commands.items():
                if len(commands) > 1 and self.warms_up:
                    run(command)  # not timed: what ran just before can halve or double a command's time
                results[name].append(run(command))
        shutil.rmtree(self.out)
        size = sum(path.stat().st_size for path in files(source)) / 1e9
        print(f"\n{title}: {size:,.2f} GB in {len(files(source))} files\n")
        print("| Command | Median, s | Range, s | Of the first | Peak, MB |\n|---|--:|--:|--:|--:|")
        yardstick = statistics.median(seconds for seconds, _ in next(iter(results.values())))
        for name, own in results.items():
            times, peaks = zip(*own)
            middle = statistics.median(times)
            cells = (f"{middle:.2f}", f"{min(times):.2f}-{max(times):.2f}", f"{middle / yardstick:.2f}")
            print(f"| {name} | {' | '.join(cells)} | {max(peaks):.0f} |", flush=True)

    def ours(self, command: str, source: Path, *flags: object) -> Command:
        return [*OURS, command, source, self.out / "result", *flags]

    def copy(self) -> None:
        source = self.source("400m")
        commands = {
            "cp -r": ["cp", "-r", "--reflink=never", source, self.out],
            "reshape": self.ours("reshape", source, *GROW, "--no-fsync"),
            "reshape --no-check-crc": self.ours("reshape", source, *GROW, "--no-fsync", "--no-check-crc"),
            "to-universal": self.ours("to-universal", source, "--no-fsync"),
        }
        self.table("Warm cache, not synced", source, commands)

    def optimizers(self) -> None:
        for model in ("400m-muon", "400m-8-bit"):
            source = self.source(model)
            commands = {
                "cp -r": ["cp", "-r", "--reflink=never", source, self.out],
                "reshape": self.ours("reshape", source, "--dp", 3, "--no-fsync"),
            }
            self.table(f"{model}, warm cache, not synced", source, commands)

    def synced(self) -> None:
        source = self.source("400m")
        commands = {
            "cp -r, sync": ["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync', source, self.out],
            "reshape": self.ours("reshape", source, *GROW),
            "to-universal": self.ours("to-universal", source),
        }
        self.table("Warm cache, synced", source, commands)
        self.table("Cold cache, synced", source, commands, evict)

    def universal(self) -> None:
        source, script = self.source("400m"), installed("deepspeed") / "checkpoint/ds_to_universal.py"
        commands = {
            "to-universal": self.ours("to-universal", source, "--no-fsync"),
            "ds_to_universal": [sys.executable, script, "--input_folder", source, "--output_folder", self.out / "tag"],
        }
        self.table("Beside DeepSpeed, not synced", source, commands)

    def export(self) -> None:
        source = self.work / "stage-3"
        if not source.exists():
            measure([*OURS, "reshape", self.source("400m"), source, "--tp", 1, "--pp", 1, "--zero-stage", 3])
        script = shutil.copy(installed("deepspeed") / "utils/zero_to_fp32.py", source)  # where DeepSpeed puts it
        commands = {
            "export": self.ours("export", source, "--no-fsync"),
            "zero_to_fp32": [sys.executable, script, source, self.out / "model", "--safe_serialization"],
        }
        self.table("Stage 3 to safetensors, not synced", source, commands)

    def merge(self) -> None:
        script = Path(__file__).with_name("lora.py")
        for size in ("0.4b", "3b"):
            source = self.work / f"lora-{size}"
            if not (source / "run/latest").exists():
                measure([sys.executable, script, source, "--generate", size])
            flags = ("--format", "hf", "--base", source / "base", "--merge-lora", "--dtype", "bfloat16", "--no-fsync")
            commands = {
                "export --merge-lora": self.ours("export", source / "run", *flags),
                "merge_and_unload": [sys.executable, script, source, "--merge-into", self.out / "model"],
                "cp -r": ["cp", "-r", "--reflink=never", source / "base", self.out],
            }
            self.table(f"LoRA of a {size} Llama, not synced", source, commands)

    def scaling(self) -> None:
        """Synced, since the larger result fits no cache. The sources are sparse, so that the disk holds it."""
        for model in ("400m", "4b"):
            source = self.source(model, sparse=True)
            self.table(f"{model}, sparse, synced", source, {"reshape": self.ours("reshape", source, *GROW)}, evict)

    def growth(self) -> None:
        growth.run(self.work / "growth", self.rounds)

    def fsdp(self) -> None:
        script = Path(__file__).with_name("fsdp.py")
        source = self.work / "fsdp-400m"
        if not source.exists():
            measure([sys.executable, script, "save", source])
        commands = {
            "cp -r": ["cp", "-r", "--reflink=never", source, self.out],
            "convert --to deepspeed": self.ours("convert", source, "--to", "deepspeed", "--dp", 8, "--no-fsync"),
            "convert --to dcp": self.ours("convert", source, "--to", "dcp", "--dp", 8, "--no-fsync"),
            "convert --to torch": self.ours("convert", source, "--to", "torch", "--no-fsync"),
        }
        self.table("From FSDP2 on 4 ranks, warm cache, not synced", source, commands)

        stage_3 = self.work / "fsdp-400m-stage-3"
        if not stage_3.exists():
            measure([*OURS, "convert", source, stage_3, "--to", "deepspeed"])
        commands = {
            "cp -r": ["cp", "-r", "--reflink=never", stage_3, self.out],
            "convert --to dcp": self.ours("convert", stage_3, "--to", "dcp", "--dp", 8, "--no-fsync"),
        }
        self.table("From stage 3 on 4 ranks, warm cache, not synced", stage_3, commands)

        model = source / "pytorch_model_fsdp_0"
        commands = {
            "export": self.ours("export", source, "--no-fsync"),
            "dcp_to_torch_save": [sys.executable, script, "dcp_to_torch_save", model, self.out / "model.pt"],
            "merge_fsdp_weights": [sys.executable, script, "merge_fsdp_weights", model, self.out / "model"],
        }
        self.table("FSDP2 to one file of weights, not synced", model, commands)

    def indexes(self) -> None:
        """Sparse files of the true sizes are planned. Narrow tensors in as many chunks are converted."""
        script = Path(__file__).with_name("fsdp.py")
        for model, ranks in (("8b", 64), ("70b", 256)):
            for form, flags in (("sparse", ["--dry-run"]), ("narrow", ["--no-fsync"])):
                source = self.work / f"fsdp-{model}-{form}"
                if not source.exists():
                    measure([sys.executable, script, form, source, model, ranks])
                for to in ("deepspeed", "dcp"):
                    command = self.ours("convert", source, "--to", to, *flags)
                    self.table(f"{model} on {ranks} ranks, {form}", source, {f"--to {to} {flags[0]}": command}, evict)

    def core(self) -> None:
        sources = {model: self.work / f"core-{model}" for model in ("400m", "59b", "235b")}
        for model, source in sources.items():
            if not source.exists():
                measure([sys.executable, Path(__file__).with_name("megatron_core.py"), source, model])
        source = sources.pop("400m")
        commands = {
            "cp -r": ["cp", "-r", "--reflink=never", source, self.out],
            "reshape": self.ours("reshape", source, "--tp", 4, "--pp", 1, "--no-fsync"),
        }
        self.table("Megatron-Core's buckets, warm cache, not synced", source, commands)
        for model, source in sources.items():
            commands = {
                "inspect": [*OURS, "inspect", source],
                "reshape --dry-run": self.ours("reshape", source, "--tp", 4, "--ep", 16, "--dry-run"),
            }
            self.table(f"A mixture of experts of {model}, sparse", source, commands, lambda source: None)

    def bucket(self) -> None:
        """Needs an S3 server of your own, with the bucket 'runs': see docs/benchmarks.md."""
        endpoint = os.environ.get("BENCHMARK_S3")
        if not endpoint:
            print("\nBENCHMARK_S3 names no server, so URLs are left out.")
            return
        source = self.source("400m")
        peer = [sys.executable, Path(__file__).with_name("buckets.py"), endpoint]
        measure([*peer, "upload", "s3://runs/source", source.parent])
        steps: list[Command] = [
            [*peer, "download", "s3://runs/source", self.out / "copy"],
            self.ours("reshape", self.out / "copy", *GROW, "--no-fsync"),
            [*peer, "upload", "s3://runs/result", self.out / "result"],
        ]
        urls = ("s3://runs/source", "s3://runs/result", "--storage-option", f"endpoint_url={endpoint}")
        commands: dict[str, Command] = {
            "download, reshape, upload": ["sh", "-c", " && ".join(shlex.join(map(str, step)) for step in steps)],
            "reshape of URLs": [*OURS, "reshape", *urls, *GROW],
        }

        def remove_result(_: Path) -> None:
            measure([*peer, "remove", "s3://runs/result", ""])

        self.warms_up = False  # each run takes minutes, and the server's cache decides
        self.table("From a bucket to a bucket", source, commands, remove_result)

    def bloom(self) -> None:
        source = self.source("bloom-176b", sparse=True)
        commands = {
            "inspect": [*OURS, "inspect", source],
            "reshape --dry-run": self.ours("reshape", source, "--tp", 8, "--pp", 24, "--dp", 4, "--dry-run"),
        }
        self.table("BLOOM-176B's shapes, sparse", source, commands, evict)


if __name__ == "__main__":
    parts = (
        "copy",
        "optimizers",
        "synced",
        "universal",
        "export",
        "merge",
        "fsdp",
        "indexes",
        "core",
        "bucket",
        "bloom",
        "scaling",
        "growth",
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder with 55 GB free, or 90 GB for scaling")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    compileall.compile_dir(installed("megatron_ext"), quiet=1)  # as pip does on installing
    for part in given.only:
        getattr(Bench(given.work.absolute(), given.rounds), part)()

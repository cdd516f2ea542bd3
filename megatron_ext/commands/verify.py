"""verify: reads every byte of a checkpoint, and names whatever is wrong with it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from megatron_ext.commands import reading
from megatron_ext.containers import safetensors, torch_read, weight_files
from megatron_ext.containers.records import walk
from megatron_ext.core.dtypes import can_be_nan
from megatron_ext.core.errors import CheckpointError, DamagedError, NotFoundError, some
from megatron_ext.core.geometry import Box
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter
from megatron_ext.core.tensors import Cast, cast
from megatron_ext.core.views import Storage, View
from megatron_ext.engine import measure
from megatron_ext.engine.checksums import Span, Spans
from megatron_ext.engine.reader import Reader, Stamp, stamp
from megatron_ext.engine.resources import given_cpus
from megatron_ext.engine.run import in_threads
from megatron_ext.formats.deepspeed import belonging, engines, folder, neutral, side_files, steps
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.options import PathLike, ReadOptions, check
from megatron_ext.storage import folders
from megatron_ext.trainers.wrappers import trainer_folder
from megatron_ext.transforms import masters, replicas, tensor_parallel, whole_model
from megatron_ext.wording import sentences

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Problem:
    kind: str  # "file", "crc", "structure", "mismatch", "drift" or "not finite"
    subject: str  # the file or tensor
    message: str


@dataclass(frozen=True)
class Verdict:
    ok: bool
    problems: list[Problem]
    notes: list[str]
    files: int
    nbytes: int
    version: int = 1


def _containers(path: Path, tag: str | None) -> list[Path]:
    try:
        location = folder.locate(path, tag)
    except NotFoundError:
        if not weight_files.is_one(path):
            raise
        return [file for file in weight_files.shard_files(path)[0] if file.suffix != ".json"]
    files = [*folder.list_files(location.folder).paths, *folders.files_under(location.folder / "zero")]
    files += [*side_files.in_tag_folder(location), *side_files.in_save_directory(location)]
    return [file for file in files if file.suffix in weight_files.SUFFIXES]


def _stamps(path: Path, check_crc: bool) -> tuple[list[Stamp], bool]:
    """The file's storages, and whether it records CRCs for them."""
    saved = safetensors.load(path) if path.suffix == ".safetensors" else torch_read.load(path, check_crc)
    found = {
        value.storage if isinstance(value, View) else value
        for value, _ in walk(saved)
        if isinstance(value, (View, Storage))
    }
    stamps = sorted(filter(None, map(stamp, found)))
    return stamps, len(stamps) == len(found)


def _values(name: str, parameter: Parameter, reader: Reader) -> list[Problem]:
    problems = []
    for state, copies in parameter.states.items():
        count = 0
        for tensor in (tensor for value in copies for tensor in value.values()):
            derived = isinstance(tensor, Cast) and state == WEIGHT
            numbers = can_be_nan(tensor.dtype) and not parameter.packed
            for box in measure.windows(Box.whole(tensor.shape)) if numbers and not derived else ():
                reader.recycle()
                values = tensor.read(reader, box)
                # A buffer may well be infinite: attention masks are.
                count += int(
                    np.count_nonzero(np.isnan(values) if parameter.kind == Kind.BUFFER else ~np.isfinite(values))
                )
        if count:
            problems.append(Problem("not finite", name, f"{name}/{state} has {count} NaN or infinite values."))
    gap = measure.Gap()
    for master, weights in zip(parameter.states.get(MASTER, ()), parameter.states[WEIGHT].on_first_stage):
        for part, weight in weights.items():
            if not isinstance(weight, Cast) and weight is not master[part]:
                found = measure.gap(
                    [cast(master[part], weight.dtype), weight], measure.windows(Box.whole(weight.shape)), reader
                )
                gap = measure.Gap(gap.count + found.count, max(gap.largest, found.largest))
    if gap.count:
        text = (
            f"The masters of {name} disagree with the 16-bit weights in {gap.count} values, by up to {gap.largest:.3g}."
        )
        problems.append(Problem("mismatch", name, text))
    if drift := replicas.drift(name, parameter, reader, whole=True):
        problems.append(Problem("drift", name, f"Replicas differ: {drift}."))
    return problems


def _unchecked(checkpoint: DeepSpeedCheckpoint) -> list[str]:
    """What nothing in this save can be held against."""
    notes = []
    if checkpoint.topology.tp > 1 and (unknown := tensor_parallel.without_rule(checkpoint)):
        notes.append(f"{len(unknown)} tensors have no rule, so any replicas among them were not compared.")
    if not checkpoint.is_run:
        return notes
    if checkpoint.optimizer is None:
        notes.append("There is no optimizer state, only the weights.")
    if not masters.saves_both(checkpoint):
        notes.append("Each weight is saved once, so a weight that was edited and saved again could not be told.")
    elif single := [name for name, p in checkpoint.parameters.items() if MASTER not in p.states]:
        notes.append(f"{some(single, 3)}: no master, so an edit that was saved again could not be told.")
    if checkpoint.optimizer:
        notes.append("Moments are saved once: they were checked for CRCs, finite values and their step, not for edits.")
    if checkpoint.native.zero_stage == 3 and checkpoint.topology.dp > 1:
        if all(map(belonging.saved_as, checkpoint.files)):
            notes.append("Two ranks' files that were swapped and then saved again could not be told.")
        else:
            notes.append("The files do not record their names, so two ranks' that are swapped could not be told.")
    return notes


def _inconsistencies(checkpoint: DeepSpeedCheckpoint) -> list[Problem]:
    problems = []
    if disagreement := steps.disagreement(checkpoint):
        problems.append(Problem("structure", str(checkpoint.location.folder), disagreement))
    if disagreement := trainer_folder.disagreement(checkpoint):
        problems.append(Problem("structure", str(checkpoint.location.save), disagreement))
    for name in checkpoint.mismatched:
        if MASTER not in checkpoint.parameters[name].states:  # masters are compared in full, with the other values
            problems.append(Problem("mismatch", name, masters.mismatch_text(replace(checkpoint, mismatched=(name,)))))
    return problems


def verify(
    checkpoint: PathLike, *, progress: Callable[[int, int], None] | None = None, **options: Unpack[ReadOptions]
) -> Verdict:
    """Damage is reported in the verdict. Only a path with no checkpoint, or an unsupported one, raises."""
    check(options, ReadOptions)
    verdicts = [_verify_engine(checkpoint, progress, options)]
    for tag in _other_engines(Path(checkpoint), options.get("tag")):
        verdicts.append(_verify_engine(tag, progress, options))
    problems = list(dict.fromkeys(problem for verdict in verdicts for problem in verdict.problems))
    notes = list(dict.fromkeys(note for verdict in verdicts for note in verdict.notes))
    return Verdict(not problems, problems, notes, sum(v.files for v in verdicts), sum(v.nbytes for v in verdicts))


def _other_engines(path: Path, tag: str | None) -> list[Path]:
    """Their tag folders, unless the user has chosen one model."""
    try:
        location = folder.locate(path, tag)
    except CheckpointError:  # the first verdict has it
        return []
    return [location.folder.parent / other for other in engines.unchosen(path, tag, location)]


def _verify_engine(checkpoint: PathLike, progress: Callable[[int, int], None] | None, options: ReadOptions) -> Verdict:
    problems: list[Problem] = []
    stamps: list[Stamp] = []
    notes, files, unchecked, source = [], [], 0, None
    try:
        files = _containers(Path(checkpoint), options.get("tag"))
        for path in files:
            try:
                own, checked = _stamps(path, options.get("check_crc", True))
                stamps, unchecked = stamps + own, unchecked + (not checked)
            except DamagedError as error:
                problems.append(Problem("file", str(path), str(error)))
        source = neutral.as_deepspeed(reading.read(checkpoint, options))
        notes = [
            *map(sentences.sentence, source.notes),
            *whole_model.missing_note(source),
            *reading.loss_notes(source),
            *_unchecked(source),
        ]
        problems += _inconsistencies(source)
    except DamagedError as error:
        if all(str(error) != problem.message for problem in problems):
            problems.append(Problem("structure", str(checkpoint), str(error)))
    notes += [f"{unchecked} files have no CRCs that could be checked."] if unchecked else []

    parameters = source.parameters if source else {}
    sizes = {name: sum(p.numel * p.dtype(state).itemsize for state in p.states) for name, p in parameters.items()}
    spans: Spans[Stamp] = Spans()
    lock, done, workers = threading.Lock(), 0, min(given_cpus(), 8)

    def check_values(name: str) -> list[Problem]:
        nonlocal done
        with Reader(32 * measure.WINDOW) as reader:
            found = _values(name, parameters[name], reader)
        with lock:
            for key, own in reader.spans.drain():
                spans.extend(key, own)
            done += sizes[name]
            if progress:
                progress(done, sum(sizes.values()))
        return found

    by_tensor = [problem for found in in_threads(check_values, parameters, workers) for problem in found]
    known: dict[Stamp, list[Span]] = dict(spans.drain())

    def check_crc(key: Stamp) -> Problem | None:
        try:
            with Reader(open_files=1) as reader:
                reader.check(key, known.get(key, ()))
        except DamagedError as error:
            return Problem("crc", key.path, str(error))
        return None

    wrong = [problem for problem in in_threads(check_crc, stamps, workers) if problem]
    repeated = {problem.message for problem in wrong}
    problems = [*wrong, *(problem for problem in problems if problem.message not in repeated), *by_tensor]
    return Verdict(
        not problems, problems, notes, len(files), sum(path.stat().st_size for path in files if path.exists())
    )

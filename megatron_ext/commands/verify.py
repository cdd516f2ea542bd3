"""verify: reads every byte of a checkpoint, and names whatever is wrong with it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_ext.commands import arguments, printed, reading
from megatron_ext.comparing import consistency
from megatron_ext.containers import safetensors, torch_read, weight_files
from megatron_ext.containers.dcp import read as dcp
from megatron_ext.containers.similar_pickles import SimilarPickles
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, DamagedError
from megatron_ext.core.notes import Note
from megatron_ext.core.problems import Fault, FaultKind
from megatron_ext.core.views import Storage
from megatron_ext.engine.reader import RecordedCrc, recorded_crc
from megatron_ext.engine.scan import ReportProgress, Scan
from megatron_ext.formats import registry
from megatron_ext.options import PathLike, ReadOptions, check
from megatron_ext.storage import folders
from megatron_ext.storage.remote import as_path
from megatron_ext.transforms import whole_model
from megatron_ext.wording import sentences

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong, in words."""

    kind: str  # "file", "crc", "structure", "mismatch", "drift" or "not finite"
    subject: str  # the file or tensor
    message: str


@dataclass(frozen=True)
class Verdict:
    """What `verify` has found. dataclasses.asdict gives what --json prints."""

    ok: bool
    problems: list[Problem]
    notes: list[str]
    files: int  # how many were checked
    nbytes: int
    version: int = 1

    def __repr__(self) -> str:
        return printed.verdict(self)


def _storages_in(path: Path, check_crc: bool, similar: SimilarPickles | None) -> list[Storage]:
    """All that a file holds, whether a parameter uses it or not."""
    if path.name == dcp.INDEX:  # it stands for the data files that it lists
        return list(dcp.Folder(path.parent, check_crc).storages())
    if path.suffix == ".safetensors":
        return [view.storage for view in safetensors.load(path).values()]
    return torch_read.index(path, check_crc, similar).storages


def _damage(kind: FaultKind, subject: PathLike, error: DamagedError) -> Fault:
    return Fault(kind, str(subject), Note.of("damage-was-refused", refusal=str(error)))


def _notes_on(checkpoint: Checkpoint) -> list[str]:
    return [
        *map(sentences.sentence, checkpoint.notes),
        *map(sentences.sentence, whole_model.missing_note(checkpoint)),
        *reading.loss_notes(checkpoint),
        *map(sentences.sentence, consistency.unchecked(checkpoint)),
    ]


class _Examination:
    """Checks one model of a save. It goes on past damage, so that all of it is named."""

    def __init__(self, path: PathLike, options: ReadOptions) -> None:
        self._path = path
        self._options = options
        self._checkpoint: Checkpoint | None = None  # stays None if it is too damaged to be read
        self._storages: list[RecordedCrc] = []  # those that record a CRC
        self._files_without_crcs = 0
        self.files: list[Path] = []
        self.faults: list[Fault] = []
        self.notes: list[str] = []

    def run(self, progress: ReportProgress | None) -> None:
        try:
            self._open_each_file()
            self._read_index()
        except DamagedError as error:
            fault = _damage(FaultKind.STRUCTURE, self._path, error)
            if all(fault.why != known.why for known in self.faults):
                self.faults.append(fault)
        if self._files_without_crcs:
            self.notes.append(sentences.sentence(Note.of("unchecked-crcs", count=self._files_without_crcs)))
        self._read_every_byte(progress)

    def _open_each_file(self) -> None:
        """Each by itself, since the format's reader stops at the first that is broken."""
        its_format, location = registry.find(as_path(self._path), self._options.get("tag"))
        self.files = its_format.tensor_files(location)
        model_files = SimilarPickles()
        for path in self.files:
            if path.suffix not in weight_files.SUFFIXES and path.name != dcp.INDEX:  # only the reader knows its parts
                continue
            similar = model_files if its_format.is_alike_on_all_ranks(path) else None
            try:
                storages = _storages_in(path, self._options.get("check_crc", True), similar)
            except DamagedError as error:
                self.faults.append(_damage(FaultKind.FILE, path, error))
                continue
            stamps = [recorded for recorded in map(recorded_crc, storages) if recorded is not None]
            self._storages += sorted(stamps)
            if len(stamps) < len(storages):
                self._files_without_crcs += 1

    def _read_index(self) -> None:
        self._checkpoint = reading.read(self._path, self._options)
        self.notes += _notes_on(self._checkpoint)
        self.faults += consistency.faults_in_index(self._checkpoint)

    def _read_every_byte(self, progress: ReportProgress | None) -> None:
        """Wrong CRCs are put first, as the likely cause of all else. One that reading met is not named twice."""
        scan = Scan()
        in_values = []
        if self._checkpoint:
            try:
                in_values = consistency.faults_in_values(self._checkpoint, scan, progress)
            except DamagedError:  # an item's header is read with its data
                if not self.faults:
                    raise
        in_crcs = [_damage(FaultKind.CRC, wrong.path, wrong.error) for wrong in scan.wrong_crcs(self._storages)]
        already_named = [fault.why for fault in in_crcs]
        in_structure = [fault for fault in self.faults if fault.why not in already_named]
        self.faults = in_crcs + in_structure + in_values


def _other_engines(path: Path, tag: str | None) -> list[Path]:
    """The other models of the save, unless the user has chosen one."""
    try:
        its_format, location = registry.find(path, tag)
    except CheckpointError:  # the first examination has reported it
        return []
    return its_format.other_engines(path, tag, location)


def _examined(path: PathLike, options: ReadOptions, progress: ReportProgress | None) -> _Examination:
    examination = _Examination(path, options)
    examination.run(progress)
    return examination


def _verdict(examinations: list[_Examination]) -> Verdict:
    """With each problem and note once: the models of a save share its side files."""
    problems = []
    notes = []
    files = []
    for examination in examinations:
        for fault in examination.faults:
            problems.append(Problem(fault.kind.value, fault.subject, sentences.sentence(fault.why)))
        notes += examination.notes
        files += examination.files
    return Verdict(
        ok=not problems,
        problems=list(dict.fromkeys(problems)),
        notes=list(dict.fromkeys(notes)),
        files=len(files),
        nbytes=sum(folders.size_of(path) for path in files if folders.exists(path)),
    )


def verify(
    checkpoint: PathLike, *, progress: Callable[[int, int], None] | None = None, **options: Unpack[ReadOptions]
) -> Verdict:
    """Reads every byte, and names whatever is missing, damaged or inconsistent.

    Damage is reported in the verdict. Only a path with no checkpoint, or an unsupported one, raises.
    """
    check(options, ReadOptions)
    arguments.check({**options, "progress": progress})
    checkpoint = arguments.source_path(checkpoint, options)
    examinations = [_examined(checkpoint, options, progress)]
    for path in _other_engines(checkpoint, options.get("tag")):
        examinations.append(_examined(path.parent, {**options, "tag": path.name}, progress))
    return _verdict(examinations)

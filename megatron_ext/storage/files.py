"""Opening a source file, with one wording for each way in which it can be broken."""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from megatron_ext.core import limits, output
from megatron_ext.core.dtypes import UINT8
from megatron_ext.core.errors import CheckpointError, DamagedError, MalformedError, UnsupportedError, over_limit
from megatron_ext.core.plan import Plan
from megatron_ext.core.text import decoded
from megatron_ext.core.views import Storage
from megatron_ext.storage import first_reads
from megatron_ext.storage.remote import RemotePath
from megatron_ext.storage.store import open_store

RESTORE = "Copy or download it again."
_COMPARED_BYTES = 1 << 20
_LFS_POINTER_START = b"version https://git-lfs"
_LFS_POINTER_LIMIT_BYTES = 1024


@contextmanager
def opened(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """Opens a source file, and gives it with its size in bytes.

    An OSError or a MalformedError from inside the block becomes a DamagedError that names the file.
    """
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise DamagedError(f"{path} is not a regular file. {RESTORE}")
        with open_store().open_stream(path) as file:
            status = path.stat() if isinstance(path, RemotePath) else os.fstat(file.fileno())
            first_reads.note(path, status)
            _check_holds_data(path, file, status.st_size)
            yield file, status.st_size
    except FileNotFoundError as error:
        raise DamagedError(f"{path} is missing. {RESTORE}") from error
    except OSError as error:
        raise DamagedError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.") from error
    except UnsupportedError as error:
        raise CheckpointError(f"Cannot read {path}: {error}. {error.remedy}") from error
    except MalformedError as error:
        raise DamagedError(f"{path} is damaged: {error}. {RESTORE}") from error


def _check_holds_data(path: Path, file: BinaryIO, nbytes: int) -> None:
    if nbytes == 0:
        raise DamagedError(f"{path} is empty: it was truncated. {RESTORE}")
    if nbytes < _LFS_POINTER_LIMIT_BYTES and file.read(len(_LFS_POINTER_START)) == _LFS_POINTER_START:
        raise DamagedError(f"{path} is a Git LFS pointer, not the data. Run 'git lfs pull' in the clone.")
    file.seek(0)


def parse_json(raw: bytes) -> dict[str, Any]:
    """The JSON object in these bytes. Call it inside `opened`, which adds the file's name to a failure."""
    try:
        value = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise MalformedError(f"it is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise MalformedError("it is not a JSON object")
    return value


def _read_all(file: BinaryIO, nbytes: int, limit_bytes: int) -> bytes:
    if nbytes > limit_bytes:
        raise over_limit("it", f"{limit_bytes >> 20} MiB")
    return file.read()


def read_small(path: Path, limit_bytes: int = limits.HEADER_BYTES) -> bytes:
    """All of a source file that is meant to be small. A larger one is refused."""
    with opened(path) as (file, nbytes):
        return _read_all(file, nbytes, limit_bytes)


def read_text(path: Path) -> str:
    """All of a small source file, as text."""
    try:
        return decoded(read_small(path))
    except UnicodeError as error:
        raise DamagedError(f"{path} is not text. {RESTORE}") from error


def read_json(path: Path, limit_bytes: int = limits.HEADER_BYTES) -> dict[str, Any]:
    """The JSON object that a source file holds."""
    with opened(path) as (file, nbytes):
        return parse_json(_read_all(file, nbytes, limit_bytes))


def read_own(path: Path) -> bytes:
    """All of a file that we wrote ourselves. Nothing is checked, and a failure is an OSError."""
    return path.read_bytes()


def whole_file(path: Path) -> Storage:
    """Any file, as bytes to copy."""
    try:
        status = path.stat()
    except OSError as error:
        raise DamagedError(f"Cannot read {path}: {error.strerror}. {RESTORE}") from error
    first_reads.note(path, status)
    return Storage(UINT8, status.st_size, str(path))


def copy_file(plan: Plan, path: str, source: Path) -> None:
    """Plans the file `path` as a copy of `source`."""
    plan.add(path, output.raw(whole_file(source)))


def opened_unchecked(path: Path) -> BinaryIO:
    """Opens a file to read a few bytes. Unlike `opened`, it takes an empty one, and lets an OSError through."""
    return open_store().open_stream(path)


def same_bytes(a: Path, b: Path) -> bool:
    """Whether two files are equal, byte for byte."""
    try:
        with opened_unchecked(a) as file_a, opened_unchecked(b) as file_b:
            while (block := file_a.read(_COMPARED_BYTES)) == file_b.read(_COMPARED_BYTES):
                if not block:
                    return True
            return False
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error


def read_rules(path: str | os.PathLike[str]) -> bytes:
    """The bytes of the file that --rules names. Unlike a checkpoint's, it may be empty, or a pipe."""
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise CheckpointError(f"Cannot read the rules file {path}: {error.strerror}. Check the path.") from error

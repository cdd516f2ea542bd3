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
from megatron_ext.core.errors import DamagedError, MalformedError
from megatron_ext.core.plan import Plan
from megatron_ext.core.views import Storage
from megatron_ext.storage import first_reads

RESTORE = "Copy or download it again."


@contextmanager
def opened(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """The open file and its size."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise DamagedError(f"{path} is not a regular file. {RESTORE}")
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            first_reads.note(path, status)
            size = status.st_size
            if size == 0:
                raise DamagedError(f"{path} is empty: it was truncated. {RESTORE}")
            if size < 1024 and file.read(32).startswith(b"version https://git-lfs"):
                raise DamagedError(f"{path} is a Git LFS pointer, not the data. Run 'git lfs pull' in the clone.")
            file.seek(0)
            yield file, size
    except FileNotFoundError as error:
        raise DamagedError(f"{path} is missing. {RESTORE}") from error
    except OSError as error:
        raise DamagedError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.") from error
    except MalformedError as error:
        raise DamagedError(f"{path} is damaged: {error}. {RESTORE}") from error


def parse_json(raw: bytes) -> dict[str, Any]:
    try:
        value = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise MalformedError(f"it is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise MalformedError("it is not a JSON object")
    return value


def read_small(path: Path, limit_bytes: int = limits.HEADER_BYTES) -> bytes:
    with opened(path) as (file, size):
        if size > limit_bytes:
            raise MalformedError(f"it is over the limit of {limit_bytes >> 20} MiB")
        return file.read()


def read_json(path: Path, limit_bytes: int = limits.HEADER_BYTES) -> dict[str, Any]:
    raw = read_small(path, limit_bytes)
    with opened(path):
        return parse_json(raw)


def whole_file(path: Path) -> Storage:
    """Any file as bytes to copy."""
    try:
        status = path.stat()
    except OSError as error:
        raise DamagedError(f"Cannot read {path}: {error.strerror}. {RESTORE}") from error
    first_reads.note(path, status)
    return Storage(UINT8, status.st_size, str(path))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def copy_file(plan: Plan, path: str, source: Path) -> None:
    """Plans the file `path` as a copy of `source`."""
    plan.add(path, output.raw(whole_file(source)))

"""A URL as a path, so that every reader finds its way through a bucket as it does through a folder."""

from __future__ import annotations

import errno
import io
import os
import re
import stat
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PosixPath
from typing import Any, BinaryIO

from megatron_ext.core.errors import CheckpointError, choices
from megatron_ext.storage import buckets
from megatron_ext.storage.buckets import Bucket, Entry
from megatron_ext.storage.range_file import RangeFile

# With one slash too, since Path turns s3://bucket into s3:/bucket.
_URL = re.compile(rf"(?P<scheme>{'|'.join(buckets.EXTRAS)}):/+(?P<rest>.*)", re.DOTALL | re.IGNORECASE)
_ANY_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]*):/")
_CREDENTIALS = re.compile(r"[^/]*@|.*\?\w[\w-]*=")


class RemotePath(PosixPath):
    """It has those of Path's methods that storage/ calls on a source. There are no links, and no permissions."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)

    @property
    def bucket(self) -> Bucket:
        """The one that holds it."""
        return buckets.named(self.parts[0].removesuffix(":"), self.parts[1])

    @property
    def _depth(self) -> int:
        """0 for a bucket or a repository. Above those nothing can be listed."""
        parts_of_root = 2
        if self.parts[:1] == ("hf:",):
            parts_of_root = 4 if self.parts[1:2] in (("datasets",), ("spaces",), ("buckets",)) else 3
        return len(self.parts) - parts_of_root

    @property
    def parent(self) -> RemotePath:
        """A bucket or a repository is its own, so that no look beside it leads into somebody else's."""
        return self if self._depth <= 0 else super().parent

    def _listing(self) -> dict[str, Entry]:
        return {} if self._depth < 0 else self.bucket.listing(str(self))

    def _entry(self) -> Entry | None:
        if self._depth <= 0:
            return Entry(is_folder=True) if self._depth < 0 or self._listing() else None
        try:
            return self.parent._listing().get(self.name)
        except buckets.RemoteError:  # a policy may allow listing only from this prefix down
            if self._listing():
                return Entry(is_folder=True)
            raise

    def names(self) -> list[str]:
        """Those of a folder's entries, sorted."""
        if not self.is_dir():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return sorted(self._listing())

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        entry = self._entry()
        if entry is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        mode = stat.S_IFDIR | 0o777 if entry.is_folder else stat.S_IFREG | 0o666
        fields = (mode, 0, 0, 1, 0, 0, entry.nbytes, 0, entry.modified_ns // 10**9, 0)
        return os.stat_result(fields, {"st_mtime_ns": entry.modified_ns, "st_ctime_ns": entry.version})

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return self._entry() is not None

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return (entry := self._entry()) is not None and entry.is_folder

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return (entry := self._entry()) is not None and not entry.is_folder

    def is_symlink(self) -> bool:
        return False

    def absolute(self) -> RemotePath:
        return self

    def resolve(self, strict: bool = False) -> RemotePath:
        return self

    def matching(self, pattern: str) -> Iterator[RemotePath]:
        """What a glob pattern without ** finds under it."""
        first, _, rest = pattern.partition("/")
        for name in self._listing():
            if fnmatchcase(name, first):
                yield from (self / name).matching(rest) if rest else [self / name]

    def read_range(self, byte_offset: int, nbytes: int) -> bytes:
        """Fewer bytes if the object ends before."""
        return self.bucket.read(str(self), byte_offset, byte_offset + nbytes, self.stat().st_size)

    def stream(self) -> BinaryIO:
        """For reading."""
        return io.BufferedReader(RangeFile(self.stat().st_size, self.read_range))


def is_url(given: str | os.PathLike[str]) -> bool:
    """Whether it names something in a bucket or on the hub."""
    return _URL.match(os.fspath(given)) is not None


def as_path(given: str | os.PathLike[str]) -> Path:
    """A local path, or a RemotePath."""
    url = _URL.match(os.fspath(given))
    return RemotePath(f"{url['scheme'].lower()}:/{url['rest']}") if url else Path(given)


def connected(given: str | os.PathLike[str], options: Mapping[str, Any] | None) -> Path:
    """What the user gave as SRC or DST, ready to be used. No refusal repeats a URL, which may hold secrets."""
    url = _URL.match(os.fspath(given))
    if url is None:
        if (other := _ANY_URL.match(os.fspath(given))) and not os.path.exists(given):
            known = choices(f"{scheme}://" for scheme in buckets.EXTRAS)
            raise CheckpointError(
                f"A URL must begin with {known}, not {other['scheme']}://. Copy the checkpoint first."
            )
        return Path(given)
    if _CREDENTIALS.match(url["rest"]):
        raise CheckpointError("A URL takes no credentials and no query. Use the usual variables, or --storage-option.")
    path = as_path(given)
    if len(path.parts) < 2 or ".." in path.parts:
        raise CheckpointError(f"{url['scheme']}:// needs a bucket or a repository, and a path without '..'.")
    buckets.connect(url["scheme"].lower(), path.parts[1], options or {})
    return path

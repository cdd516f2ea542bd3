"""Writing to an object store. A file goes up from start to end, in parts, and appears only when it is committed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from megatron_ext.core.errors import CheckpointError
from megatron_ext.storage.buckets import RemoteError
from megatron_ext.storage.remote import RemotePath

_PART_BYTES = 8 << 20
_MOST_PARTS = 9000  # S3 takes 10,000


class Upload:
    """One multipart upload. One thread at a time may use it."""

    def __init__(self, path: RemotePath, nbytes: int) -> None:
        self._path = path
        self._nbytes = nbytes
        self._sent_bytes = 0
        part_bytes = max(_PART_BYTES, -(-nbytes // _MOST_PARTS))
        with path.bucket.requests(str(path)):
            self._file = path.bucket.file_system.open(str(path), "wb", block_size=part_bytes, autocommit=False)

    def append(self, byte_offset: int, buffers: Sequence[memoryview]) -> None:
        """The next bytes."""
        if byte_offset != self._sent_bytes:
            raise CheckpointError(f"{self._path} was not written in order at byte {byte_offset}. Report this bug.")
        with self._path.bucket.requests(str(self._path)):
            for buffer in buffers:
                self._sent_bytes += self._file.write(buffer)

    def finish(self) -> None:
        """Sends the last part."""
        if self._sent_bytes != self._nbytes:
            raise CheckpointError(f"{self._path} got {self._sent_bytes} of {self._nbytes} bytes. Report this bug.")
        with self._path.bucket.requests(str(self._path)):
            self._file.close()

    def commit(self) -> None:
        """Makes the finished object appear."""
        with self._path.bucket.requests(str(self._path)):
            self._file.commit()

    def discard(self) -> None:
        """Frees its parts, if the store can still be reached."""
        self._file.closed = True  # or the library would send the rest when it lets go of the file
        with suppress(RemoteError, FileNotFoundError), self._path.bucket.requests(str(self._path)):
            self._file.discard()


def put(path: RemotePath, content: bytes) -> None:
    """Writes a small object in one request."""
    try:
        with path.bucket.requests(str(path)):
            path.bucket.file_system.pipe_file(str(path), content)
    except FileNotFoundError as error:
        raise CheckpointError(f"The bucket of {path} does not exist. Create it, or choose another DST.") from error


def remove(paths: Sequence[RemotePath]) -> None:
    """Removes objects one after another. They need not exist."""
    for path in paths:
        with suppress(FileNotFoundError), path.bucket.requests(str(path)):
            path.bucket.file_system.rm_file(str(path))


def discard_abandoned(folder: RemotePath, names: Collection[str]) -> None:
    """Frees the parts that a killed run has left of these files. S3 would keep them, unseen, and charge for them."""
    if folder.parts[0] != "s3:":
        return
    bucket_name = folder.parts[1]
    keys = {"/".join((folder / name).parts[2:]) for name in names}
    call = folder.bucket.file_system.call_s3
    with suppress(RemoteError, FileNotFoundError), folder.bucket.requests(str(folder)):  # a policy may not allow it
        found: dict[str, Any] = call("list_multipart_uploads", Bucket=bucket_name, Prefix="/".join(folder.parts[2:]))
        for upload in found.get("Uploads", []):
            if upload["Key"] in keys:
                call("abort_multipart_upload", Bucket=bucket_name, Key=upload["Key"], UploadId=upload["UploadId"])

"""Object stores and the Hugging Face hub, through fsspec. Credentials and retries are that library's."""

from __future__ import annotations

import os
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NamedTuple

from isal.isal_zlib import crc32

from megatron_ext.core.errors import CheckpointError

EXTRAS = {"s3": "s3", "gs": "gcs", "hf": "hub"}  # by scheme: the extra of ours that serves it

# Small reads, such as those of headers, share blocks. While a file is read in order, ever more are fetched at once.
_BLOCK_BYTES = 64 << 10
_SMALL_READ_BYTES = 256 << 10
_MOST_BLOCKS_AT_ONCE = 32
_MOST_BLOCKS_KEPT = 512
_SECRET_VARIABLE = re.compile(r"(AWS|HF|HUGGING|GOOGLE|FSSPEC)\w*(KEY|SECRET|TOKEN)\w*")
_SHORTEST_SECRET = 6
_SIGNED_QUERY = re.compile(r"\?\S+")


class RemoteError(CheckpointError):
    """A store has refused a request or cannot be reached. That says nothing about the checkpoint."""


class Entry(NamedTuple):
    """What a listing says of an object, or of a prefix that others share."""

    is_folder: bool
    nbytes: int = 0
    modified_ns: int = 0
    version: int = 0  # changes whenever the object is written


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for inner in value.values():
            yield from _texts_in(inner)
    elif isinstance(value, str):
        yield value


def _entry(info: Mapping[str, Any]) -> Entry:
    if info["type"] == "directory":
        return Entry(is_folder=True)
    modified = info.get("LastModified") or info.get("mtime")
    modified_ns = int(modified.timestamp()) * 10**9 if isinstance(modified, datetime) else 0
    version = info.get("ETag") or info.get("generation") or info.get("blob_id")
    return Entry(False, int(info["size"]), modified_ns, crc32(str(version).encode()))


class Bucket:
    """One bucket, or one owner's repositories on the hub. Any thread may use it. Objects go by their whole URLs."""

    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        self._secrets = [*_texts_in(options), *(os.environ[key] for key in os.environ if _SECRET_VARIABLE.match(key))]
        self._listings: dict[str, dict[str, Entry]] = {}
        self._blocks: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        self._last_fetches: dict[str, tuple[int, int]] = {}  # by URL: the next block, and how many were fetched
        self._lock = threading.Lock()
        try:
            import fsspec

            file_system_class = fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            raise CheckpointError(f"For {scheme}:// install megatron-ext[{EXTRAS[scheme]}].") from error
        with self.requests(f"{scheme}://"):
            self.file_system = file_system_class(**{**options, "use_listings_cache": False})

    @contextmanager
    def requests(self, url: str) -> Iterator[None]:
        """Turns whatever the library raises into one error, from which all credentials are gone."""
        try:
            yield
        except (FileNotFoundError, CheckpointError):
            raise
        except Exception as error:  # each library has errors of its own, and those of its HTTP client
            reason = _SIGNED_QUERY.sub("", f"{type(error).__name__}: {error}".splitlines()[0])
            for secret in self._secrets:
                if len(secret) >= _SHORTEST_SECRET:
                    reason = reason.replace(secret, "***")
            message = f"Cannot reach {url} ({reason[:300]}). Check the URL, your credentials and --storage-option."
        else:
            return
        raise RemoteError(message) from OSError(reason)  # the original may quote a request

    def forget(self) -> None:
        """Makes the next look at any folder or object ask the store again."""
        with self._lock:
            self._listings.clear()
            self._blocks.clear()

    def listing(self, url: str) -> dict[str, Entry]:
        """What lies directly under a prefix, by name. Empty if nothing does."""
        if (known := self._listings.get(url)) is not None:
            return known
        try:
            with self.requests(url):
                found = self.file_system.ls(url, detail=True)
        except FileNotFoundError:
            found = []
        depth = url.partition("://")[2].count("/")
        inside = {info["name"].rstrip("/"): info for info in found}
        entries = {name.rpartition("/")[2]: _entry(info) for name, info in inside.items() if name.count("/") > depth}
        self._listings[url] = entries
        return entries

    def _fetch(self, url: str, start: int, stop: int) -> bytes:
        with self.requests(url):
            content: bytes = self.file_system.cat_file(url, start=start, end=stop)
        return content

    def _block(self, url: str, number: int, blocks_wanted: int, size: int) -> bytes:
        with self._lock:
            if (url, number) in self._blocks:
                self._blocks.move_to_end((url, number))
                return self._blocks[url, number]
            next_block, last_count = self._last_fetches.get(url, (-1, 0))
            count = max(blocks_wanted, min(2 * last_count, _MOST_BLOCKS_AT_ONCE) if number == next_block else 1)
            self._last_fetches[url] = (number + count, count)

        content = self._fetch(url, number * _BLOCK_BYTES, min(size, (number + count) * _BLOCK_BYTES))
        with self._lock:
            for index, start in enumerate(range(0, len(content), _BLOCK_BYTES)):
                self._blocks[url, number + index] = content[start : start + _BLOCK_BYTES]
            while len(self._blocks) > _MOST_BLOCKS_KEPT:
                self._blocks.popitem(last=False)
        return content[:_BLOCK_BYTES]

    def read(self, url: str, start: int, stop: int, size: int) -> bytes:
        """A range of an object of `size` bytes, as far as it reaches."""
        stop = min(stop, size)
        if start >= stop:
            return b""
        if stop - start > _SMALL_READ_BYTES:
            return self._fetch(url, start, stop)
        numbers = range(start // _BLOCK_BYTES, -(-stop // _BLOCK_BYTES))
        content = b"".join(self._block(url, number, numbers.stop - number, size) for number in numbers)
        return content[start % _BLOCK_BYTES :][: stop - start]


_connected: dict[tuple[str, str], Bucket] = {}


def _for_scheme(options: Mapping[str, Any], scheme: str) -> dict[str, Any]:
    """An option such as 's3.endpoint_url' is for that scheme alone."""
    own = {}
    for key, value in options.items():
        its_scheme, _, name = key.rpartition(".")
        if its_scheme in ("", scheme):
            own[name] = value
    return own


def connect(scheme: str, name: str, options: Mapping[str, Any]) -> None:
    """From now on, reaches this bucket with these options, and believes nothing that was seen of it before."""
    _connected[scheme, name] = Bucket(scheme, _for_scheme(options, scheme))


def named(scheme: str, name: str) -> Bucket:
    """A bucket as it was last connected, or else with the usual credentials."""
    if (scheme, name) not in _connected:
        connect(scheme, name, {})
    return _connected[scheme, name]


def forget_all() -> None:
    """See `Bucket.forget`."""
    for bucket in list(_connected.values()):
        bucket.forget()


def are_in_use() -> bool:
    """Whether this process has reached any."""
    return bool(_connected)

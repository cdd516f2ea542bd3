"""Wherever publishing is stopped, a loader finds the earlier result, the new one, or none, and no file is lost."""

import os
from contextlib import suppress

import pytest

from megatron_ext.storage.publish import Move, Pointer, partial_path, publish
from megatron_ext.storage.store import open_store
from support import corpus


class Killed(BaseException):
    pass


def fill(folder, **contents):
    folder.mkdir()
    for name, content in contents.items():
        (folder / name).write_text(content)


def test_a_file_is_made_of_parts_from_several_stores(tmp_path):
    target = tmp_path / "file"
    staged = str(partial_path(target))
    open_store().begin(staged, 8, 0o600)
    for byte_offset, part in ((5, b"567"), (0, b"01"), (2, b"234")):
        store = open_store()
        store.begin(staged, 8, 0o600)
        store.put(staged, byte_offset, len(part), [memoryview(part[:1]), memoryview(part[1:])])
        store.close()
    open_store().finish(staged)
    assert not target.exists()
    publish(partial_path(target), target)
    assert corpus.contents(tmp_path) == {"file": b"01234567"}


@pytest.mark.parametrize("renames", range(4))
def test_the_pointer_moves_only_after_a_folder_has_been_replaced_whole(renames, tmp_path, monkeypatch):
    tag, old, latest = tmp_path / "tag", tmp_path / "old", tmp_path / "latest"
    fill(tag, rank0="earlier", rank1="earlier", notes="mine")
    fill(partial_path(tag), rank0="new")
    rename, allowed = os.rename, iter(range(renames))

    def rename_until_killed(*paths):
        if next(allowed, None) is None:
            raise Killed
        rename(*paths)

    monkeypatch.setattr(os, "rename", rename_until_killed)
    with suppress(Killed):
        publish(
            partial_path(tag),
            tag,
            set_aside=[Move(tag, old)],
            bring_back=[Move(old / "notes", tag / "notes")],
            pointers=[Pointer(latest, b"tag", 0o600, partial_path(latest))],
        )
    assert {path.name: path.read_text() for path in tag.glob("rank*")} == [
        {"rank0": "earlier", "rank1": "earlier"},
        {},
        {"rank0": "new"},
        {"rank0": "new"},
    ][renames]
    assert [path.read_text() for path in tmp_path.glob("*/notes")] == ["mine"]
    assert latest.exists() == (renames == 3)

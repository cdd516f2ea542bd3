"""Changes the files of a copied checkpoint."""

import zipfile
from contextlib import contextmanager

import torch

from support import reference


@contextmanager
def changing(path):
    saved = reference.load(path)
    with torch.no_grad():
        yield saved
    torch.save(saved, path)


def flip_a_bit(path):
    """The lowest bit of a value in the largest storage, so that only the CRC can tell."""
    with zipfile.ZipFile(path) as archive:
        content = archive.read(
            max((i for i in archive.infolist() if "/data/" in i.filename), key=lambda i: i.file_size)
        )
    whole = bytearray(path.read_bytes())
    whole[whole.rindex(content) + len(content) // 8 * 4] ^= 1
    path.write_bytes(whole)

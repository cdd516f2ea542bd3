import shutil

import pytest

from support import world


@pytest.fixture
def folder():
    """The same on every rank."""
    path = world.shared_folder()
    yield path
    world.once(shutil.rmtree, path)

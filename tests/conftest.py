import os
import shutil

import pytest

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
pytest.register_assert_rewrite("support")


def pytest_ignore_collect(collection_path, config):
    """tests/ranks runs under mpirun, which test_ranks.py starts."""
    return True if collection_path.name == "ranks" and not config.getoption("--with-mpi") else None


@pytest.fixture
def large_folder(tmp_path):
    """pytest would keep it after the run."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that the others run beside them."""
    items.sort(key=lambda item: item.path.name != "test_ranks.py")

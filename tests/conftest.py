import os
import shutil

import pytest

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
# So that no test, and no process that one starts, looks for real credentials in files or at a metadata address.
os.environ.update(
    AWS_ACCESS_KEY_ID="MADEUPACCESSKEY",
    AWS_SECRET_ACCESS_KEY="made-up-secret-0123456789",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)
pytest.register_assert_rewrite("support")

SLOW_FILES = (
    "test_cases.py",
    "test_damage_matrix.py",
    "test_install.py",
    "test_interruptions.py",
    "test_jobs.py",
    "test_real_backends.py",
    "test_real_megatron_core.py",
    "test_slurm.py",
    "test_urls.py",
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow tests, and the corpus beside the clone")
    parser.addoption(
        "--exhaustive", action="store_true", help="also run the further cases of the real trainers' sweeps"
    )


def pytest_configure(config):
    if config.getoption("--quick"):
        os.environ["MEGATRON_EXT_QUICK_TESTS"] = "1"  # for support.corpus, in every worker
    if config.getoption("--with-mpi"):
        config.pluginmanager.import_plugin("support.job_fixtures")


def pytest_ignore_collect(collection_path, config):
    """The folders named jobs run under mpirun, which test_jobs.py starts."""
    if collection_path.name == "jobs" and not config.getoption("--with-mpi"):
        return True
    if collection_path.name in SLOW_FILES and config.getoption("--quick"):
        return True
    return None


@pytest.fixture
def large_folder(tmp_path):
    """pytest would keep it after the run."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def pytest_collection_modifyitems(config, items):
    """The longest tests start first, so that the others run beside them."""
    items.sort(key=lambda item: item.path.name != "test_jobs.py")
    if not config.getoption("--exhaustive"):
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    if config.getoption("--quick"):
        items[:] = [item for item in items if not any(map(item.get_closest_marker, ("slow", "hub")))]

import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.slurm import Cluster
from tests.support.slurm_trial import BatchJob


@pytest.fixture(scope="session")
def running_cluster():
    home = Path(tempfile.mkdtemp(prefix="slurm-"))  # A socket's path must be short.
    cluster = Cluster(home)
    yield cluster
    cluster.close()
    shutil.rmtree(home)


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.mend()


@pytest.fixture
def sbatch(cluster, tmp_path):
    return lambda *arguments, **options: BatchJob(cluster, tmp_path, *arguments, **options).submit()

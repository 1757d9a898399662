import os

import pytest
from hypothesis import settings

# Before anything imports JAX or a Kubernetes client.
os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8", "KUBECONFIG": os.devnull, "COLUMNS": "200"}
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # Compiling is most of what the tests do.
for name in [name for name in os.environ if name.startswith("RESLICE_") and name != "RESLICE_CONDA_CHANNEL"]:
    del os.environ[name]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--upstream", action="store_true", help="run the real JobSet controller in the sandbox")


@pytest.fixture(scope="session")
def sandbox(request, tmp_path_factory):
    from reslice_sandbox.sandbox import Sandbox
    from tests.support.upstream import install_jobset

    upstream = install_jobset if request.config.getoption("--upstream") else None
    made = Sandbox.up(tmp_path_factory.mktemp("sandbox"), slices=0, install_jobset=upstream)
    yield made
    made.down()


def _launcher(sandbox, tmp_path_factory):
    from tests.support.trial import Trial

    trials = []

    def launch(**options):
        trials.append(Trial(sandbox, tmp_path_factory.mktemp("trial"), **options))
        return trials[-1]

    yield launch
    for trial in trials:
        trial.close()


launch = pytest.fixture(name="launch")(_launcher)
launch_shared = pytest.fixture(name="launch_shared", scope="class")(_launcher)

"""A launch that lacks the SDK's dependencies says so before it starts a host."""

import sys

import pytest

from reslice_cli.launching import checks
from tests.support.manifests import spec


def test_only_a_job_that_needs_jax_from_this_environment_is_refused_without_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    command = ["python", "train.py"]
    with pytest.raises(ModuleNotFoundError) as refusal:
        checks.require_launchable(spec(command=command))
    assert refusal.value.name == "jax"
    checks.require_launchable(spec(command=command, runtime="Program"))
    checks.require_launchable(spec(command=["sh", "train.sh"]))

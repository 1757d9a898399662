"""What is the platform's fault, and not the script's."""

import jax
import pytest
from jax._src import xla_bridge

import reslice
from reslice._runtimes.multicontroller.compile import compilation_cache
from reslice._runtimes.multicontroller.failures import StartFailure, is_link_failure
from reslice._runtimes.multicontroller.trainer.joining import require_accelerators


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (jax.errors.JaxRuntimeError("UNAVAILABLE: connection reset"), True),
        (jax.errors.JaxRuntimeError("INTERNAL: Megascale transport failed"), True),
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory"), False),
        (RuntimeError("UNAVAILABLE: the script's own service"), False),
    ],
)
def test_only_a_broken_link_is_worth_a_restart(error, expected):
    assert is_link_failure(error) == expected


def test_a_gpu_job_is_refused_if_jax_has_fallen_back_to_the_cpu_unasked(monkeypatch):
    require_accelerators("gpu")
    monkeypatch.setattr(type(jax.config), "values", {"jax_platforms": None})
    with pytest.raises(reslice.ResliceError, match="asks for GPUs, but JAX finds none"):
        require_accelerators("gpu")


@pytest.mark.parametrize(
    ("reason", "raised", "message"),
    [
        ("INTERNAL: Failed to open libtpu.so: no such file", reslice.ResliceError, r"Install jax\[tpu\]"),
        ("UNKNOWN: TPU initialization failed: open(/dev/vfio/0): Device or resource busy", StartFailure, "busy"),
    ],
)
def test_a_quiet_fallback_to_the_cpu_is_retried_unless_libtpu_is_missing(monkeypatch, reason, raised, message):
    jax.devices()
    monkeypatch.setattr(type(jax.config), "values", {"jax_platforms": None})
    monkeypatch.setitem(xla_bridge._backend_errors, "tpu", reason)
    with pytest.raises(raised, match=message):
        require_accelerators("tpu")


def test_the_compilation_cache_counts_as_shared_only_if_every_rank_would_find_the_leaders_entries(
    monkeypatch, tmp_path
):
    def use(directory):
        values = {"jax_compilation_cache_dir": directory, "jax_enable_compilation_cache": True}
        monkeypatch.setattr(type(jax.config), "values", values)

    def view(mount, probe, topology="4x4"):
        """The same path leads to each pod's own directory, unless they mount the same one."""
        (tmp_path / mount).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / mount)
        return compilation_cache.cache_identity(probe, topology)

    use("cache")
    view("leader", "")
    with compilation_cache.probe_file(write=True) as probe:
        other, leader = view("other", probe), view("leader", probe)
        assert compilation_cache.is_shared([leader, view("leader", probe)])
        assert not compilation_cache.is_shared([leader, other])
        assert not compilation_cache.is_shared([leader, view("leader", probe, topology="2x8")])
    assert not list(tmp_path.glob("*/cache/*"))
    use("gs://bucket/cache")
    assert compilation_cache.is_shared([view("leader", probe), view("other", probe)])
    use(None)
    assert not compilation_cache.is_shared([view("leader", probe)] * 2)
    assert compilation_cache.is_shared([None]), "one rank cannot disagree with itself"

"""What is the platform's fault, and not the script's."""

import errno
import socket
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import xla_bridge
from jax.experimental.custom_partitioning import custom_partitioning

import reslice
from reslice._host.dead_threads import report_dead_threads
from reslice._host.peers.listening import serve_each
from reslice._jax.multicontroller import joining
from reslice._jax.multicontroller.compile import compilation_cache, executables
from reslice._jax.multicontroller.failures import DevicesMissing, StartFailure, is_link_failure
from reslice._jax.multicontroller.joining import require_accelerators
from reslice._jax.xla_errors import is_broken_device, is_device_failure

XlaError = jax.errors.JaxRuntimeError


def blamed(error):
    kinds = {"host": is_broken_device, "device": is_device_failure, "link": is_link_failure}
    return next((kind for kind, is_so in kinds.items() if is_so(error)), "script")


def raised(error):
    with pytest.raises(type(error)):
        raise error
    return error


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (XlaError("UNAVAILABLE: connection reset"), "link"),
        (XlaError("INTERNAL: Megascale transport failed"), "link"),
        (XlaError("FAILED_PRECONDITION: NcclCommunicator aborted"), "link"),
        (XlaError("CANCELLED: NcclCommunicator aborted"), "link"),
        (XlaError("INTERNAL: NCCL operation ncclGroupEnd() failed: remote process exited"), "link"),
        (ValueError("UNKNOWN: Gloo all-reduce failed: Connection closed by peer"), "link"),
        (XlaError("INTERNAL: CUDA error: : CUDA_ERROR_CONTAINED"), "device"),
        (XlaError("INTERNAL: CUDA_ERROR_ILLEGAL_INSTRUCTION: an illegal instruction was encountered"), "device"),
        (ValueError("INTERNAL: CUDA_ERROR_LAUNCH_FAILED: unspecified launch failure"), "device"),
        (XlaError("INTERNAL: Core halted unexpectedly: INTERNAL: Accelerator device halted prematurely"), "device"),
        (XlaError("INTERNAL: CUDA_ERROR_ECC_UNCORRECTABLE: uncorrectable ECC error encountered"), "host"),
        (XlaError("INTERNAL: CUDA_ERROR_OUT_OF_MEMORY: out of memory"), "script"),
        (XlaError("RESOURCE_EXHAUSTED: out of memory; the largest buffer is megascale-recv.1"), "script"),
        (RuntimeError("UNAVAILABLE: the script's own service"), "script"),
        (ValueError("this model needs NCCL or megascale"), "script"),
        (raised(ValueError("INTERNAL: the script has found no NCCL")), "script"),
        (KeyError("INTERNAL: CUDA_ERROR_ECC_UNCORRECTABLE"), "script"),
    ],
)
def test_an_error_is_the_platforms_only_if_xla_says_so(error, expected):
    assert blamed(error) == expected


def test_a_wrapped_error_keeps_its_kind_unless_reslice_has_explained_it():
    def wrapped_in(kind):
        error = kind("the step failed")
        error.__cause__ = XlaError("UNAVAILABLE: connection reset")
        return blamed(error)

    assert (wrapped_in(KeyError), wrapped_in(reslice.ResliceError)) == ("link", "script")


def test_the_error_of_a_scripts_callback_is_its_own_whatever_it_mentions():
    def refuse(_):
        raise ValueError("NCCL is not what this needs")

    with pytest.raises((XlaError, ValueError)) as caught:
        jax.jit(lambda x: jax.pure_callback(refuse, jax.ShapeDtypeStruct((), "f"), x))(1.0).block_until_ready()
    assert ("NCCL" in str(caught.value), blamed(caught.value)) == (True, "script")


def test_xla_knows_the_flag_that_keeps_it_from_aborting_nccl_and_the_users_flags_stay(tmp_path):
    own = "--xla_force_host_platform_device_count=3 --xla_gpu_nccl_terminate_on_error=false"
    (tmp_path / "flags").write_text(own + "\n")
    variables = joining.nccl_environment(str(tmp_path / "flags"))
    assert variables == joining.nccl_environment(own)
    assert variables["XLA_FLAGS"].endswith("--xla_gpu_nccl_terminate_on_error=true")
    script = "from jaxlib import xla_client; print(len(xla_client.make_cpu_client().devices()))"
    result = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert result.stdout == "3\n", result.stderr  # XLA aborts on a flag that it does not know.


@pytest.mark.parametrize(("counts", "unfit"), [([7, 8], [0]), ([8, 7, 8, 6], [1, 3]), ([4, 8, 4], [1]), ([7, 7], [])])
def test_a_host_that_shows_other_devices_than_the_rest_is_the_only_one_given_up(counts, unfit):
    verdict = joining._compare([joining._Backend(topology="", cache_identity=None, device_count=n) for n in counts])
    errors = {}
    for rank, count in enumerate(counts):
        try:
            joining._require_equal_hosts(count, verdict.device_counts)
        except DevicesMissing as error:
            errors[rank] = error
    assert len(errors) == (len(counts) if unfit else 0)
    assert [rank for rank, error in errors.items() if error.is_own] == unfit


def test_a_dead_thread_is_reported_only_if_it_is_reslices(monkeypatch):
    printed, reported = [], []
    monkeypatch.setattr(threading, "excepthook", lambda dead: printed.append(dead.thread.name))
    report_dead_threads(reported.append)
    for name in ("uploader", "reslice-orders"):
        thread = threading.Thread(target=lambda: 1 / 0, name=name)
        thread.start()
        thread.join()
    assert printed == ["uploader", "reslice-orders"]
    (message,) = reported
    assert message.startswith("the thread reslice-orders died of ZeroDivisionError")


def test_a_server_goes_on_accepting_after_it_has_run_out_of_files_or_threads():
    errors = [OSError(errno.EMFILE, "Too many open files"), RuntimeError("can't start new thread")]

    class Listener(socket.socket):
        def accept(self):
            if errors:
                raise errors.pop()
            return super().accept()

    def greet(accepted):
        with accepted:
            accepted.sendall(b"!")

    with Listener(fileno=socket.create_server(("127.0.0.1", 0)).detach()) as listener:
        serve_each(listener, greet, "reslice-test")
        with socket.create_connection(listener.getsockname(), 30) as client:
            assert client.recv(1) == b"!"
        listener.shutdown(socket.SHUT_RDWR)


def partition(scale, mesh, arguments, result):
    return mesh, lambda x: scale * x, result.sharding, (arguments[0].sharding,)


def test_a_librarys_partitioned_call_has_one_key_for_each_set_of_static_arguments(monkeypatch):
    """cuDNN's attention is such a call."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    batch = jax.device_put(jnp.ones(4), jax.NamedSharding(mesh, jax.P("data")))
    scaled = custom_partitioning(lambda x, scale: scale * x, static_argnums=(1,))
    scaled.def_partition(partition, sharding_rule="i -> i")
    first, again, other = (jax.jit(lambda x, scale=scale: scaled(x, scale)).lower(batch) for scale in (2.0, 2.0, 3.0))
    assert first.as_text() != again.as_text()
    assert executables.program_text(first) == executables.program_text(again)
    assert executables.executable_key(first, mesh, None) is None, "the script's own partitioner may have been edited"
    monkeypatch.setattr(executables, "is_library", lambda _: True)
    keys = [executables.executable_key(lowered, mesh, None) for lowered in (first, again, other)]
    assert (None in keys, keys[0] == keys[1], keys[0] == keys[2]) == (False, True, False)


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

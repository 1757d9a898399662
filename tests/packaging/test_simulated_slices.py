"""The simulated Pathways slices fail as errors, never as crashes."""

import subprocess
import sys

SCRIPT = """
import sys, jax, numpy
from pathwaysutils.experimental.split_by_mesh_axis import split_by_mesh_axis
from pathwaysutils.experimental.concatenate_by_mesh_axis import concatenate_by_mesh_axis
from reslice_sandbox.pods import slices

simulated = slices._Slices(count=2, devices_each=4, shift=0)
slices._fail_on_lost_arrays(simulated)
simulated.down = set()
mesh = jax.sharding.Mesh(numpy.array(jax.devices()).reshape(2, 4), ("slice", "data"))
state = jax.device_put(numpy.ones(4), jax.NamedSharding(mesh, jax.P()))
replicas = split_by_mesh_axis(jax.device_put(state, may_alias=False), "slice")
aliases = split_by_mesh_axis(state, "slice")
donated = split_by_mesh_axis(jax.device_put(state, may_alias=False), "slice")
concatenate_by_mesh_axis(donated, "slice")  # They stay alive, as in the traceback of a load that failed.

simulated._to_delete = {1}
jax.eval_shape(lambda: simulated.delete_lost_arrays(0, sys._getframe()))
assert not state.is_deleted(), "not from inside JAX"
simulated.delete_lost_arrays(0, sys._getframe())
print([array.is_deleted() for array in (state, *replicas, *aliases)], aliases[0].sum())
try:
    split_by_mesh_axis(state, "slice")
except jax.errors.JaxRuntimeError as error:
    print(str(error).partition(":")[0])
"""


def test_a_lost_slices_arrays_are_deleted_and_the_snapshotter_gets_data_loss_from_them():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "[True, False, True, False, True] 4.0\nDATA_LOSS\n"), result.stderr


WORKERS = """
import os, signal, subprocess, sys, jax
from concurrent.futures import ThreadPoolExecutor, wait
from pathwaysutils.elastic import elastic
from reslice_sandbox.pods import patches, worker
from reslice_sandbox.processes import tied_to_parent
from reslice_sandbox.sandbox import wait_for

os.environ["RESLICE_SANDBOX_PATHWAYS"] = f"2,1,4,{sys.argv[1]}"
checker = elastic.DefaultSliceHealthChecker
patches._simulate_slices(elastic)
assert elastic.DefaultSliceHealthChecker is checker

def start(job):
    return subprocess.Popen(tied_to_parent([sys.executable, "-IS", worker.__file__, f"{sys.argv[1]}/{job}-0"]))

def await_answers(*ids):
    wait_for(lambda: elastic.get_active_slice_indices() == set(ids), f"slices {ids} to answer", 30)

workers = [start(0)]
try:
    await_answers(1)  # Job 0 is not slice 0.
    workers.append(start(1))
    await_answers(0, 1)

    array = jax.device_put(jax.numpy.zeros(4), jax.devices()[4])
    workers.append(start(0))  # It waits for the place of the first.
    workers[0].kill()
    wait_for(array.is_deleted, "a replacement to start with empty memory", 30)
    await_answers(0, 1)

    workers[1].send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        def hanging_probe():
            probe = threads.submit(elastic.get_active_slice_indices)
            return wait([probe], 1).not_done and probe
        probe = wait_for(hanging_probe, "a probe to hang", 30)
        workers[1].kill()
        probe.result(30)
    await_answers(1)
finally:
    for process in workers:
        process.kill()
        process.wait()
"""


def test_upstreams_checker_fails_on_a_dead_worker_and_hangs_on_a_frozen_one_under_another_number(tmp_path):
    result = subprocess.run([sys.executable, "-c", WORKERS, str(tmp_path)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

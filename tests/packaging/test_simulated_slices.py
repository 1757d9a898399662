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
state = jax.device_put(numpy.zeros(4), jax.NamedSharding(mesh, jax.P()))
replicas = split_by_mesh_axis(jax.device_put(state, may_alias=False), "slice")
donated = split_by_mesh_axis(jax.device_put(state, may_alias=False), "slice")
concatenate_by_mesh_axis(donated, "slice")  # They stay alive, as in the traceback of a load that failed.

simulated._unswept = {1}
jax.eval_shape(lambda: simulated.sweep(0, sys._getframe()))
assert not state.is_deleted(), "not from inside JAX"
simulated.sweep(0, sys._getframe())
print([array.is_deleted() for array in (state, *replicas)])
try:
    split_by_mesh_axis(state, "slice")
except jax.errors.JaxRuntimeError as error:
    print(str(error).partition(":")[0])
"""


def test_a_lost_slices_arrays_are_deleted_and_the_snapshotter_gets_data_loss_from_them():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "[True, False, True]\nDATA_LOSS\n"), result.stderr

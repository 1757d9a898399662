"""The agent's child. It waits as a standby with its imports done, then runs `main` for one epoch."""

import gc
import importlib
import os
import sys
import traceback
from typing import Any, NoReturn

from reslice._host.assignment import DESCRIPTORS
from reslice._host.control import events
from reslice._host.dead_threads import report_dead_threads
from reslice._host.errors import NeedsNewEpoch, NeedsRollback, ResliceError, clipped, describe, fault_of
from reslice._host.log import log
from reslice._host.peers.slots import SnapshotSlot
from reslice._host.threads import wait_to_be_killed
from reslice._jax.multicontroller import signals
from reslice._jax.multicontroller.agent_link import AgentLink
from reslice._jax.multicontroller.early_backend import refuse_early_backend
from reslice._jax.multicontroller.failures import DevicesMissing, ExecutableFailure, StartFailure, is_link_failure
from reslice._jax.multicontroller.orders import follow_orders
from reslice._jax.multicontroller.rescuing import Rescuer
from reslice._jax.multicontroller.unwinding import Resizing
from reslice._jax.multicontroller.world import TrainerWorld
from reslice._jax.xla_errors import is_aborted_collective, is_broken_device, is_device_failure
from reslice._trainer.entry import enter
from reslice._trainer.script import Script
from reslice.protocol import Fault


def _run_epoch(script: Script, world: TrainerWorld) -> Any:
    """Returns what `main` returned. After a planned resize it does not return."""
    try:
        return enter(script, world)
    except BaseException as error:
        if not world.is_unwinding:
            raise
        if not isinstance(error, Resizing | SystemExit):  # The state is safe, so this need not end the job.
            log.error("the script raised an error while it cleaned up for a resize", exc_info=error)
            world.warn("CleanupFailed", f"the script raised {error!r} while it cleaned up for a resize")
    return world.hand_over()  # Outside the handler, which would keep the locals of `main` alive.


def _give_up_host(link: AgentLink, why: str) -> NoReturn:
    log.error("giving up this host, because %s", why)
    link.emit(events.HostUnfit())
    wait_to_be_killed()


def _leave_failed_epoch(link: AgentLink, rescuer: Rescuer, error: BaseException) -> None:
    """Returns only if the error is the script's own.

    The operator hears first, so that it can plan the next epoch while the state is being rescued.
    """
    if is_broken_device(error):
        _give_up_host(link, f"a device has failed: {error}")
    if is_aborted_collective(error):
        rescuer.give_up("a collective was aborted, so the last steps may have ended with wrong results")
    if is_device_failure(error):
        fault = Fault(kind="device", message=clipped(describe(error)))
    elif is_link_failure(error):
        fault = Fault(kind="link", message=clipped(f"lost touch with another host: {error}"))
    else:
        _print_once(error)
        code = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
        link.emit(events.Faulted(fault=fault_of(error), exit_code=code))
        rescuer.after_scripts_error()
        return
    log.warning("%s", fault.message)
    link.emit(events.Faulted(fault=fault))
    rescuer.after_failure()
    os._exit(1)  # Exit now, so that the accelerators are free by the time that the next epoch comes.


def _print_once(error: BaseException) -> None:
    """The job may end during the rescue, before Python would have printed the traceback."""
    if isinstance(error, SystemExit):
        return
    traceback.print_exception(error)
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = lambda kind, last, frames: None if last is error else sys.__excepthook__(kind, last, frames)


def _crash(message: str) -> events.Faulted:
    return events.Faulted(fault=Fault(kind="crash", message=clipped(message)))


def train(script: Script) -> Any:
    descriptors = os.environ[DESCRIPTORS]
    if not descriptors:
        raise ResliceError("a MultiController script can call only one @reslice.elastic function, and only once")
    os.environ[DESCRIPTORS] = ""
    signals.hold()
    refuse_early_backend()
    first, *others = map(int, descriptors.split(","))
    link, slots = AgentLink(first), [SnapshotSlot(descriptor) for descriptor in others]
    if script.settings.checkpoint_directory:  # Orbax is slow to import, so that is done while standing by.
        importlib.import_module("reslice._trainer.checkpoints.checkpoints")
    gc.freeze()  # A full collection over the imported modules would stall some step.
    report_dead_threads(lambda message: link.emit(_crash(message)))
    rescuer, assignment = Rescuer(link.emit), link.stand_by()
    follow_orders(link, rescuer)
    try:
        world = TrainerWorld(script, link, assignment, slots)
        rescuer.attach(world, assignment, script.settings.accelerator_kind)
        result = _run_epoch(script, world)
    except StartFailure as error:
        link.emit(events.StartFailed(message=clipped(str(error))))
        wait_to_be_killed()
    except DevicesMissing as error:
        if error.is_own:
            _give_up_host(link, str(error))
        log.warning("%s", error)
        wait_to_be_killed()
    except ExecutableFailure as error:
        log.warning("%s", error)
        link.emit(_crash(str(error)))
        wait_to_be_killed()
    except (NeedsRollback, NeedsNewEpoch) as error:
        link.emit(events.Faulted(fault=fault_of(error)))
        wait_to_be_killed()
    except BaseException as error:
        _leave_failed_epoch(link, rescuer, error)
        raise
    world.close()
    return result

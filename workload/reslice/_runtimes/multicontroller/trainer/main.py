"""The agent's child. It waits as a standby with its imports done, then runs `main` for one epoch."""

import os
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from reslice._control import events
from reslice._errors import IndivisibleBatch, NonFiniteLoss, ResliceError, clipped, fault_of
from reslice._log import log
from reslice._run import enter
from reslice._runtimes.base import JitContext, World
from reslice._runtimes.multicontroller.assignment import DESCRIPTORS, READY, Assignment
from reslice._runtimes.multicontroller.compile.executables import Executables
from reslice._runtimes.multicontroller.compile.jit import ElasticJit
from reslice._runtimes.multicontroller.failures import (
    ExecutableFailure,
    StartFailure,
    is_device_failure,
    is_link_failure,
)
from reslice._runtimes.multicontroller.peers.connection import PeerError
from reslice._runtimes.multicontroller.peers.rendezvous import SAVE, RendezvousClient
from reslice._runtimes.multicontroller.peers.slots import SnapshotSlot
from reslice._runtimes.multicontroller.trainer.joining import join
from reslice._runtimes.multicontroller.trainer.leaving import DepartureWatch
from reslice._runtimes.multicontroller.trainer.snapshots import SlotSnapshots
from reslice._runtimes.multicontroller.trainer.stopping import StopAgreement
from reslice._runtimes.multicontroller.trainer.unwinding import Resizing, run_exit_handlers
from reslice._runtimes.multicontroller.trainer.warm_up import warm_up
from reslice._script import Script
from reslice.protocol import Fault

T = TypeVar("T")


class AgentLink:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._lock = threading.Lock()

    def stand_by(self) -> Assignment:
        self._socket.sendall(READY)
        with self._socket.makefile("rb") as lines:
            return Assignment.model_validate_json(lines.readline())

    def emit(self, event: events.Event) -> None:
        with self._lock:
            self._socket.sendall(event.model_dump_json().encode() + b"\n")


class TrainerWorld(World):
    def __init__(self, script: Script, link: AgentLink, release: Assignment, slots: Sequence[SnapshotSlot]) -> None:
        kind = script.settings.accelerator_kind
        self.directive, self.is_leader = release.directive, release.directive.rank == 0
        self._link, self._board = link, RendezvousClient(release.directive)
        self._stop = StopAgreement(self._board)
        joined = join(release, self._board, kind)
        self.slices = joined.slices
        self.snapshots = self._snapshots = SlotSnapshots(slots, release, self._board, on_cpu=kind == "cpu")
        self._executables = Executables(release, self._board, joined.stores, joined.topology, link.emit)
        self.background = ThreadPoolExecutor(1, "reslice-compile") if self.is_leader else None
        self._departures = DepartureWatch(self._board, release.directive, link.emit)
        self._boundaries = 0
        self.is_unwinding = False

    @property
    def in_batch(self) -> bool:
        return self._departures.in_batch

    @in_batch.setter
    def in_batch(self, held: bool) -> None:
        self._departures.note_batch(held)

    def emit(self, event: events.Event) -> None:
        self._departures.note_event(event)
        if not (self.is_unwinding and isinstance(event, events.Entered)):
            self._link.emit(event)

    def agree(self, topic: str, value: Any, decide: Callable[[list[Any]], T]) -> T:
        self._departures.note_agreement()
        return self._board.agree(topic, value, decide)

    def jit(self, function: Callable[..., Any], options: dict[str, Any], context: JitContext) -> Callable[..., Any]:
        if options.get("static_argnums") is not None or options.get("static_argnames") is not None:
            return super().jit(function, options, context)
        return ElasticJit(
            function,
            options,
            context,
            self._executables,
            self.directive.sizes,
            self.background,
            self._departures.calling,
        )

    def should_stop(self, step: int) -> bool:
        self._departures.note_step(step)
        self._boundaries += 1
        if self._boundaries == 1 and not self._board.is_under_way(proposed=True):
            _await_agent()
        if self._boundaries == 2:  # Not sooner: the first step is what a recovery waits for.
            self._snapshots.prepare()
        return self._stop.reached(step)

    def should_save(self) -> bool:
        return self._board.is_raised(SAVE)

    def is_peer_failure(self, error: BaseException) -> bool:
        return is_link_failure(error) or is_device_failure(error) or isinstance(error, ExecutableFailure)

    def finish(self, step: int) -> None:
        if not self.is_unwinding:
            self.emit(events.Entered(phase="save"))  # Waiting for the leader's export is no slow step.
            self._departures.leave(step)

    def pause(self) -> NoReturn:
        if not self.is_unwinding:
            with suppress(PeerError):  # So that the time for cleaning up starts together on all hosts.
                self.agree("pause", None, len)
            self._departures.stop()
            self.is_unwinding = True
            self.emit(events.Unwinding())
        raise Resizing

    def hand_over(self) -> NoReturn:
        """Called once `main` has been left for a planned resize."""
        run_exit_handlers()
        with suppress(PeerError):  # Ending the leader's trainer aborts the others, so it waits for their cleanup.
            self._board.agree("unwound", None, len)
        self._link.emit(events.Entered(phase="paused"))
        _await_agent()


def _await_agent() -> NoReturn:
    """The agent ends this process. Exiting would run JAX's shutdown barrier, and abort the other ranks."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    while True:
        threading.Event().wait()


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


def train(script: Script) -> Any:
    descriptors = os.environ[DESCRIPTORS]
    if not descriptors:
        raise ResliceError("a MultiController script can call only one @reslice.elastic function, and only once")
    os.environ[DESCRIPTORS] = ""
    first, *others = map(int, descriptors.split(","))
    link, slots = AgentLink(first), [SnapshotSlot(descriptor) for descriptor in others]
    warm_up(script.settings)
    release = link.stand_by()
    try:
        world = TrainerWorld(script, link, release, slots)
        result = _run_epoch(script, world)
    except StartFailure as error:
        link.emit(events.StartFailed(message=clipped(str(error))))
        _await_agent()
    except ExecutableFailure as error:
        log.warning("%s", error)
        link.emit(events.Faulted(fault=Fault(kind="crash", message=clipped(str(error)))))
        _await_agent()
    except (NonFiniteLoss, IndivisibleBatch) as error:
        link.emit(events.Faulted(fault=fault_of(error)))
        _await_agent()
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else 1
        link.emit(events.Faulted(fault=fault_of(stop), exit_code=code))
        raise
    except BaseException as error:
        if is_device_failure(error):
            log.error("giving up this host, because a device has failed: %s", error)
            link.emit(events.HostUnfit())
            _await_agent()
        if not is_link_failure(error):
            link.emit(events.Faulted(fault=fault_of(error)))
            raise
        log.warning("lost touch with another host: %s", error)
        link.emit(events.Faulted(fault=Fault(kind="link", message=clipped(f"lost touch with another host: {error}"))))
        os._exit(1)  # Now, so that the accelerators are free by the time that the next epoch comes.
    if world.background:
        world.background.shutdown(cancel_futures=True)
    return result

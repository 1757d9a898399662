"""The runtime interface for one MultiController trainer."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any, NoReturn, TypeVar

from jax.stages import Compiled

from reslice._host.assignment import Assignment
from reslice._host.control import events
from reslice._host.errors import clipped
from reslice._host.log import log
from reslice._host.peers.connection import PeerError
from reslice._host.peers.lockstep import Lockstep
from reslice._host.peers.rendezvous import SAVE, RendezvousClient
from reslice._host.peers.slots import RESCUE_SLOTS, SnapshotSlot
from reslice._host.peers.stopping import StopAgreement
from reslice._host.threads import wait_to_be_killed
from reslice._jax.multicontroller import launches, signals
from reslice._jax.multicontroller.agent_link import AgentLink
from reslice._jax.multicontroller.compile.background import Background
from reslice._jax.multicontroller.compile.executables import Executables
from reslice._jax.multicontroller.compile.jit import Compiler, ElasticJit
from reslice._jax.multicontroller.failures import (
    ExecutableFailure,
    is_link_failure,
)
from reslice._jax.multicontroller.joining import join
from reslice._jax.multicontroller.shards import read_in_parts
from reslice._jax.multicontroller.snapshots import SlotSnapshots
from reslice._jax.multicontroller.unwinding import Resizing, run_exit_handlers
from reslice._jax.xla_errors import is_device_failure
from reslice._trainer.script import Script
from reslice._trainer.world import JitContext, World, has_static_arguments
from reslice.protocol import Fault

T = TypeVar("T")
V = TypeVar("V")


class TrainerWorld(World):
    keeps_executables = True

    def __init__(self, script: Script, link: AgentLink, assignment: Assignment, slots: Sequence[SnapshotSlot]) -> None:
        kind = script.settings.accelerator_kind
        self.directive, self.is_leader = assignment.directive, assignment.directive.rank == 0
        self._link, self._rendezvous = link, RendezvousClient(assignment.directive, attempt=assignment.attempt)
        self._stop = StopAgreement(self._rendezvous)
        joined = join(assignment, self._rendezvous, script.settings)
        self.slices = joined.slices
        self.snapshots = self._snapshots = SlotSnapshots(
            slots[:-RESCUE_SLOTS],
            assignment,
            self._rendezvous,
            on_cpu=kind == "cpu",
            redundancy=script.settings.snapshot_redundancy,
            copies=script.settings.snapshot_copies,
            for_rescue=slots[-RESCUE_SLOTS:],
            warn=self.warn,
        )
        self._lane, self._lockstep = self._rendezvous.lane(), Lockstep(self._rendezvous, self._report_error)
        self._watching = ExitStack()
        self._watching.callback(self._lockstep.close)
        if self.has_peers:
            self.read_in_parts = read_in_parts
            self._watching.enter_context(launches.watched(self._collective))
        self._compiler = Compiler(
            Executables(assignment, self._rendezvous, joined.stores, joined.topology, link.emit),
            Background(),
            self.directive.sizes,
            is_leader=self.is_leader,
            run=self._run_program,
            agree=self.agree,
        )
        self.rescued_step = assignment.rescued_step
        self._boundaries = 0
        self.is_unwinding = False

    @property
    def has_peers(self) -> bool:
        return len(self.directive.slices) * self.directive.hosts_per_slice > 1

    def _report_error(self, message: str) -> None:
        log.error("%s", message)
        self._link.emit(events.Faulted(fault=Fault(kind="error", message=clipped(f"ResliceError: {message}"))))

    def _run_program(self, name: str, call: Callable[[], T]) -> T:
        with self._collective(f"{name} of run.jit"), launches.announced():
            return self.timer.dispatch(call)

    def _collective(self, action: str) -> AbstractContextManager[None]:
        self.collectives += self.has_peers and self._rendezvous.is_in_loop
        return self.together(action)

    def together(self, action: str) -> AbstractContextManager[None]:
        return self._lockstep.together(action) if self.has_peers else nullcontext()

    def emit(self, event: events.Event) -> None:
        if isinstance(event, events.Restored | events.Committed):
            self._lane.step = event.step
        if not (self.is_unwinding and isinstance(event, events.Entered)):
            self._link.emit(event)

    def agree(self, topic: str, value: V, decide: Callable[[list[V]], T]) -> T:
        return self._rendezvous.agree(topic, value, decide)

    def jit(self, function: Callable[..., Any], options: dict[str, Any], context: JitContext) -> Callable[..., Any]:
        if has_static_arguments(options):
            return super().jit(function, options, context)
        return ElasticJit(function, options, context, self._compiler)

    def compiled(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Compiled:
        own = jitted.compiled_for((args, kwargs)) if isinstance(jitted, ElasticJit) else None
        return own or super().compiled(jitted, args, kwargs)

    def close(self) -> None:
        """`main` has returned, and its result is saved."""
        self._compiler.background.close()
        self._watching.close()
        signals.release()

    def should_stop(self, step: int) -> bool:
        signals.hold()
        self._boundaries += 1
        if self._boundaries == 1 and not self._rendezvous.is_under_way(proposed=True):
            wait_to_be_killed()
        if self._boundaries == 1 and self.directive.donors:  # The first commit releases them, and their backups.
            self._snapshots.wait()
        if self._boundaries >= 2:
            self._compiler.background.start()
        self._snapshots.is_stopping = self._stop.reached(step)
        return self._snapshots.is_stopping

    def should_save(self) -> bool:
        return self._rendezvous.is_raised(SAVE)

    def is_peer_failure(self, error: BaseException) -> bool:
        return is_link_failure(error) or is_device_failure(error) or isinstance(error, ExecutableFailure)

    def finish(self) -> None:
        if not self.is_unwinding:
            self._lane.wait_for_all("the end of main()")

    def pause(self) -> NoReturn:
        if not self.is_unwinding:
            with suppress(PeerError):  # So that the time for cleaning up starts together on all hosts.
                self.agree("pause", None, len)
            self._lockstep.close()
            self.is_unwinding = True
            self.emit(events.Unwinding())
        raise Resizing

    def hand_over(self) -> NoReturn:
        """Called once `main` has been left for a planned resize."""
        run_exit_handlers()
        signals.release()
        with suppress(PeerError):  # Ending the leader's trainer aborts the others, so it waits for their cleanup.
            self._rendezvous.lane("cleanup").wait_for_all("the end of the cleanup")
        self._link.emit(events.Entered(phase="paused"))
        wait_to_be_killed()

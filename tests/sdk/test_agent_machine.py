"""The agent's decisions, with no process, socket or clock. The report is the real one."""

import signal

import pytest

from reslice._host.agent.machine import effects, inputs
from reslice._host.agent.machine.epochs import RAISED_SECONDS
from reslice._host.agent.machine.standbys import FIRST_STEPS, MAX_STANDBY_DELAY
from reslice._host.agent.machine.start_retries import BACKOFF_SECONDS
from reslice._host.agent.machine.state import Agent, Exited
from reslice._host.agent.machine.stuck_drains import STUCK_SECONDS
from reslice._host.agent.machine.trainers import UNWIND_SECONDS
from reslice._host.agent.machine.transitions import FINISH_TIMEOUT, transition
from reslice._host.assignment import Order
from reslice._host.control import events
from reslice._host.control.channel import OPERATOR_TIMEOUT, TERMINATED
from reslice._host.control.progress import Progress
from reslice._host.peers.rendezvous import DRAIN, SAVE
from reslice.protocol import CheckOrder, Deadlines, Fault, Rescue
from tests.support.messages import make_directive


class Host:
    """Drives one agent. Each method returns the effects that it caused."""

    def __init__(self):
        self.agent, self.now = Agent(), 100.0
        self.progress = Progress("job", lambda: None, lambda: self.now)
        self.wait(0)

    @property
    def report(self):
        return self.progress.current

    def send(self, happened):
        self.agent, todo = transition(self.agent, happened, self.now)
        for effect in list(todo):
            match effect:
                case events.Event():
                    self.progress.apply(effect)
                case effects.EnterEpoch(epoch, abrupt):
                    self.progress.leave(epoch, abrupt=abrupt)
                case effects.CheckDeadline(deadlines, handover):
                    self.progress.check_deadline(deadlines, handover=handover)
                    if self.report.training.fault:
                        todo += self.send(inputs.DeadlineMissed(self.report.epoch))
        return todo

    def wait(self, seconds):
        self.now += seconds
        return self.send(inputs.Tick())

    def order(self, epoch, rank=0, slices=(0, 1), **fields):
        return self.send(inputs.DirectiveReceived(make_directive(epoch=epoch, rank=rank, slices=slices, **fields)))

    def standby_is_ready(self):
        return self.send(inputs.StandbyReady(self.agent.standby.child))

    def tell(self, event):
        return self.send(inputs.TrainerEvent(self.agent.trainer.child, event))

    def commit(self, step):
        return self.tell(events.Committed(step=step, loss=None, replayed=False))

    def trainer_exits(self, code=-signal.SIGKILL):
        return self.send(inputs.ChildExited(self.agent.trainer.child, code))


def of(kind, todo):
    return [effect for effect in todo if isinstance(effect, kind)]


def flags(todo):
    return [effect.flags for effect in of(effects.RaiseFlags, todo)]


def joining(**fields):
    """Child 1 is the trainer of epoch 1."""
    host = Host()
    host.standby_is_ready()
    host.order(1, **fields)
    return host


def training(**fields):
    """Child 1 has committed step 5, and child 2 stands by."""
    host = joining(**fields)
    host.tell(events.Entered(phase="start"))
    host.tell(events.Restored(step=5 - FIRST_STEPS, source="peer"))
    for step in range(6 - FIRST_STEPS, 6):
        host.commit(step)
    host.standby_is_ready()
    return host


def test_a_member_gets_its_trainer_as_soon_as_the_standby_is_ready():
    host = Host()
    assert not of(effects.Assign, host.order(1))
    assert (host.report.epoch, host.report.phase, host.report.ready) == (1, "join", False)
    (assign,) = of(effects.Assign, host.standby_is_ready())
    assert (assign.child, assign.directive.epoch, assign.attempt) == (1, 1, 0)


def test_the_next_standby_waits_for_the_first_steps_but_not_for_ever():
    host = joining()
    assert not of(effects.StartStandby, host.wait(MAX_STANDBY_DELAY - 1))
    assert not any(of(effects.StartStandby, host.commit(step)) for step in range(1, FIRST_STEPS))
    assert effects.StartStandby(2) in host.commit(FIRST_STEPS)
    assert not host.report.ready
    host.standby_is_ready()
    assert host.report.ready
    assert effects.StartStandby(2) in joining().wait(MAX_STANDBY_DELAY)


def test_three_standbys_in_a_row_that_die_before_they_are_ready_end_the_pod_with_their_code():
    host = Host()
    for ready in (False, False, True, False, False):
        if ready:
            host.standby_is_ready()
        assert of(effects.StartStandby, host.send(inputs.ChildExited(host.agent.standby.child, 7)))
        assert not host.report.ready
    assert host.send(inputs.ChildExited(host.agent.standby.child, 7))[-1] == effects.Exit(7)


def test_after_a_failure_the_next_trainer_starts_when_the_old_one_is_gone_and_knows_its_last_step():
    host = training()
    assert host.order(2, reached=3) == [effects.EndChild(1)]
    host.commit(6)
    assert host.report.epoch == 1
    todo = host.trainer_exits()
    assert effects.EnterEpoch(2, abrupt=True) in todo
    assert [(assign.child, assign.directive.history.reached) for assign in of(effects.Assign, todo)] == [(2, 6)]
    assert (host.report.training.fault, host.report.training.broke_off) == (None, False)


@pytest.mark.parametrize("in_time", [True, False])
def test_after_a_failure_the_trainer_is_killed_only_when_it_has_rescued_its_state_or_is_late(in_time):
    host = training()
    host.tell(events.RescueReady(seconds=5))
    assert host.order(2, holds_state=True) == [effects.Send(1, Order(rescue=True))]
    assert not of(effects.EndChild, host.wait(4.9))
    assert effects.EndChild(1) in (host.tell(events.RescueEnded(rescue=Rescue(step=5))) if in_time else host.wait(0.2))
    assert not of(effects.EndChild, host.wait(1))
    assert of(effects.Assign, host.trainer_exits())
    host.tell(events.Restored(step=5, source="snapshot"))
    host.commit(6)
    assert host.report.training.resumed.rescue == (Rescue(step=5) if in_time else Rescue.too_late(5))


def rescuable():
    host = training()
    host.tell(events.RescueReady(seconds=5))
    return host


def test_a_rescue_may_take_any_time_while_it_makes_progress_and_is_given_up_soon_after_that_ends():
    host = rescuable()
    host.order(2, holds_state=True)
    for _ in range(100):
        assert not of(effects.EndChild, host.wait(4) + host.tell(events.RescueReady(seconds=6)))
    assert not of(effects.EndChild, host.wait(5) + host.commit(6))
    assert effects.EndChild(1) in host.wait(1)


def test_a_trainer_that_dies_in_its_rescue_has_its_workers_ended_before_the_next_one_starts():
    host = rescuable()
    host.order(2, holds_state=True)
    todo = of(effects.EndChild | effects.Assign, host.trainer_exits(-signal.SIGABRT))
    assert [type(effect) for effect in todo] == [effects.EndChild, effects.Assign]
    assert "ended with code -6" in host.progress.rescue.failure


def test_a_failed_script_rescues_and_cleans_up_and_its_exit_code_outlasts_the_epoch_that_saves():
    host = rescuable()
    host.tell(events.Faulted(fault=Fault(kind="error", message="SystemExit: 3"), exit_code=3))
    todo = host.order(2, holds_state=True, save=True) + host.wait(4)
    todo += host.tell(events.RescueEnded(rescue=Rescue(step=5))) + host.wait(RAISED_SECONDS - 0.5)
    assert not of(effects.EndChild, todo)
    assert effects.EndChild(1) in host.wait(0.5)
    assert of(effects.Assign, host.trainer_exits())[0].directive.save
    host.tell(events.Entered(phase="start"))
    host.tell(events.Unwinding())
    host.trainer_exits()
    assert host.order(2, ended=True)[-1] == effects.Exit(3)


@pytest.mark.parametrize("raises", [True, False])
def test_an_error_after_sigterm_is_not_the_scripts_and_its_state_is_rescued(raises):
    host = rescuable()
    host.send(inputs.Signalled(signal.SIGTERM))
    host.tell(events.Faulted(fault=Fault(kind="error", message="a worker died"))) if raises else host.trainer_exits(1)
    assert (host.report.training.fault.kind, "after its host had SIGTERM" in host.report.training.fault.message) == (
        "crash",
        True,
    )
    assert bool(of(effects.Send, host.order(2, graceful=True, holds_state=True))) == raises


@pytest.mark.parametrize(
    ("phase", "orders", "seconds"),
    [
        ("user", {"epoch": 1, "save": True}, STUCK_SECONDS),
        ("user", {"epoch": 2, "graceful": True, "rank": None, "slices": (2,), "holds_state": True}, STUCK_SECONDS),
        ("step", {"epoch": 1, "save": True}, STUCK_SECONDS + 3 * 2),
        ("user", {"epoch": 2, "graceful": True, "rank": None, "slices": (1,), "holds_state": True}, None),
        ("user", {"epoch": 1}, None),
        ("save", {"epoch": 1, "save": True}, None),
    ],
)
def test_after_sigterm_a_stuck_drain_is_broken_off_only_if_that_is_what_saves_the_state(phase, orders, seconds):
    host = rescuable()
    host.wait(2)
    host.commit(6)
    host.tell(events.Entered(phase=phase))
    host.order(**orders)
    host.wait(60)
    host.send(inputs.Signalled(signal.SIGTERM))
    host.wait((seconds or 60) - 0.5)
    assert host.report.training.fault is None
    todo = host.wait(1)
    assert (host.report.training.fault and host.report.training.fault.kind) == (seconds and "crash")
    assert bool(of(effects.Send, todo)) == bool(seconds and orders["epoch"] == 2)


@pytest.mark.parametrize("orders", [{"holds_state": False}, {"holds_state": True, "ceiling": 3}])
def test_no_rescue_is_waited_for_if_nobody_would_use_it(orders):
    host = training()
    host.tell(events.RescueReady(seconds=5))
    assert host.order(2, **orders) == [effects.EndChild(1)]


def test_the_standby_is_not_spent_on_an_epoch_that_ended_while_the_trainer_was_being_killed():
    host = training()
    host.order(2)
    host.order(3)
    assert [assign.directive.epoch for assign in of(effects.Assign, host.trainer_exits())] == [3]


@pytest.mark.parametrize(("save", "expected"), [(False, (DRAIN,)), (True, (SAVE, DRAIN))])
def test_a_planned_resize_drains_once_and_kills_the_trainer_only_when_it_has_paused(save, expected):
    host = training()
    todo = host.order(2, graceful=True, save=save) + host.wait(5) + host.tell(events.Unwinding())
    assert (flags(todo), of(effects.EndChild, todo)) == ([expected], [])
    assert effects.EndChild(1) in host.tell(events.Entered(phase="paused"))
    assert effects.EnterEpoch(2, abrupt=False) in host.trainer_exits()


@pytest.mark.parametrize("under_way", [True, False])
def test_before_its_first_commit_a_host_asks_the_leader_whether_to_drain(under_way):
    host = joining()
    todo = host.order(2, graceful=True) + host.wait(1) + host.send(inputs.UnderWayAnswered(0, not under_way))
    assert (len(of(effects.AskIfUnderWay, todo)), flags(todo), of(effects.EndChild, todo)) == (1, [], [])
    todo = host.send(inputs.UnderWayAnswered(1, under_way))
    assert (bool(flags(todo)), effects.EndChild(1) in todo) == (under_way, not under_way)


def test_a_fault_or_a_lost_slice_ends_a_drain_at_once():
    host = training()
    host.order(2, graceful=True)
    assert effects.EndChild(1) in host.tell(events.Faulted(fault=Fault(kind="link", message="reset")))
    host.trainer_exits()
    assert host.report.training.broke_off

    host = training()
    host.order(2, graceful=True)
    host.tell(events.Unwinding())
    assert host.order(3) == [effects.EndChild(1)]


def test_a_hang_is_reported_and_is_not_drained():
    host = training(deadlines=Deadlines(step=30))
    host.wait(29)
    assert host.report.training.fault is None
    host.wait(2)
    assert host.report.training.fault.kind == "hang"
    assert host.order(2, graceful=True) == [effects.EndChild(1)]


def test_a_slow_cleanup_is_cut_short_with_a_notice_and_no_fault():
    host = training(deadlines=Deadlines(save=1))
    host.order(2, graceful=True, deadlines=Deadlines(save=1))
    host.tell(events.Unwinding())
    assert not host.wait(UNWIND_SECONDS)
    assert of(effects.EndChild, host.wait(0.1) + host.wait(0.1)) == [effects.EndChild(1)]
    assert of(effects.Assign, host.trainer_exits())
    assert ([notice.reason for notice in host.report.notices], host.report.training.broke_off) == (
        ["CleanupFailed"],
        False,
    )


def test_after_sigterm_the_host_saves_by_itself_if_the_operator_does_not_answer():
    host = training()
    assert not flags(host.send(inputs.Signalled(signal.SIGTERM)) + host.wait(OPERATOR_TIMEOUT))
    assert host.report.terminating
    assert flags(host.wait(0.1)) == [(SAVE, DRAIN)]
    assert host.order(2, rank=None) == [effects.EndChild(1, grace=1)]
    assert host.send(inputs.Dismissed())[-1] == effects.Exit(TERMINATED)


def test_sigterm_ends_a_pod_that_has_never_heard_from_the_operator():
    assert Host().send(inputs.Signalled(signal.SIGTERM))[-2:] == [effects.EndChild(1), effects.Exit(TERMINATED)]


def test_other_signals_go_to_the_trainer():
    assert training().send(inputs.Signalled(signal.SIGUSR1)) == [effects.SignalChild(1, signal.SIGUSR1)]
    assert Host().send(inputs.Signalled(signal.SIGUSR1)) == []


@pytest.mark.parametrize(
    ("code", "kind", "message", "pod_code"),
    [
        (0, "error", "the script exited with code 0 before main() had returned, after step 5", 1),
        (3, "error", "the script exited with code 3, after step 5", 3),
        (-6, "crash", "the trainer was killed by signal 6 (Aborted)", 134),
        (-15, "crash", "the trainer was killed by signal 15 (Terminated)", 143),
    ],
)
def test_an_unexpected_exit_is_a_fault_and_gives_a_failed_job_its_exit_code(code, kind, message, pod_code):
    host = training()
    assert effects.EndChild(1) in host.trainer_exits(code)
    assert host.report.training.fault == Fault(kind=kind, message=message)
    assert host.order(1, ended=True) == [effects.EndChild(2), effects.Exit(pod_code)]
    assert (host.wait(1), host.agent.role) == ([], Exited(pod_code))


def test_a_trainer_that_the_kernel_ended_for_its_memory_is_reported_so():
    host = training()
    host.send(inputs.ChildExited(1, -signal.SIGKILL, out_of_memory=True))
    assert (host.report.training.fault.kind, "out of memory" in host.report.training.fault.message) == ("crash", True)


def test_a_trainer_that_dies_of_its_pods_sigterm_has_not_crashed():
    host = training()
    host.send(inputs.Signalled(signal.SIGTERM))
    host.trainer_exits(-signal.SIGTERM)
    assert host.report.training.fault is None


@pytest.mark.parametrize("rank", [0, 1])
def test_only_the_leader_reports_the_finish_and_it_exits_even_if_the_operator_is_away(rank):
    host = training(rank=rank)
    host.tell(events.Entered(phase="returned"))
    host.trainer_exits(0)
    assert (host.report.finished, host.report.phase, host.report.training.fault) == (rank == 0, "idle", None)
    assert bool(of(effects.Assign, host.order(2, rank=rank))) == (rank == 1)
    assert (effects.Exit(0) in host.wait(FINISH_TIMEOUT + 1)) == (rank == 0)


def test_a_host_with_a_broken_device_exits():
    assert training().tell(events.HostUnfit())[-1] == effects.Exit(1)


def test_a_former_member_keeps_its_snapshots_until_the_operator_no_longer_needs_them():
    host = training()
    todo = host.order(2, rank=None, holds_state=True) + host.trainer_exits() + host.wait(60)
    assert not of(effects.ClearSnapshots | effects.Assign, todo)
    assert host.order(2, rank=None) == [effects.ClearSnapshots()]


@pytest.mark.parametrize(
    ("commits", "slices", "rejected"), [(False, (0, 1), True), (True, (0, 1), False), (False, (0,), False)]
)
def test_a_loaded_executable_is_rejected_only_if_nothing_else_explains_the_crash(commits, slices, rejected):
    host = training()
    host.tell(events.TryingExecutable(key="key"))
    if commits:
        host.commit(6)
    host.trainer_exits(-signal.SIGABRT)
    assert (effects.RejectExecutables(frozenset({"key"})) in host.order(2, slices=slices)) == rejected


def test_a_failed_start_is_retried_in_the_same_epoch_with_a_growing_pause_and_then_costs_the_host():
    host = joining()
    for attempt, pause in enumerate(BACKOFF_SECONDS):
        todo = host.trainer_exits(-signal.SIGABRT) if attempt % 2 else host.tell(events.StartFailed(message="busy"))
        assert [proposal.failures for proposal in of(effects.ProposeStartFailure, todo)] == [attempt + 1]
        host.send(inputs.StartFailureAnswered(1, attempt, (0, attempt + 1)))
        assert not of(effects.Log, host.wait(pause - 0.5))
        assert "trying again to start JAX" in of(effects.Log, host.wait(0.5))[0].message
        assert [assign.attempt for assign in of(effects.Assign, host.standby_is_ready())] == [attempt + 1]
    host.tell(events.StartFailed(message="busy"))
    todo = host.send(inputs.StartFailureAnswered(1, 4, (0, 5)))
    assert "JAX failed to start 5 times: busy" in todo[0].message
    assert (todo[-1], host.report.epoch, host.report.training.fault) == (effects.Exit(1), 1, None)


def test_another_hosts_failed_start_replaces_this_trainer_but_does_not_count_against_this_host():
    host = joining()
    host.send(inputs.StartFailureAnswered(1, 0, (1, 1)))
    assert effects.EndChild(1) in host.wait(1)
    host.standby_is_ready()
    assert not host.send(inputs.ChildExited(1, -signal.SIGKILL)) + host.send(inputs.StartFailureAnswered(1, 0, (1, 1)))
    assert of(effects.ProposeStartFailure, host.tell(events.StartFailed(message="no peer")))[0].failures == 1

    todo = host.send(inputs.StartFailureAnswered(1, 1, (1, 5))) + host.wait(60)
    assert (of(effects.Exit | effects.EndChild, todo), host.report.training.fault) == ([], None)


def test_a_failed_start_with_no_leader_to_tell_is_a_broken_link():
    host = joining()
    host.tell(events.StartFailed(message="refused"))
    host.send(inputs.StartFailureAnswered(1, 0, None))
    assert host.report.training.fault == Fault(
        kind="link", message="lost touch with the leader while JAX started: refused"
    )


def test_the_agent_answers_for_a_trainer_that_gives_no_stack_and_passes_a_drills_delay_on_once():
    host = joining()
    assert of(effects.Send, host.order(1, stack_request="why")) == [effects.Send(1, Order(stack_request="why"))]
    assert (of(effects.SignalChild, host.wait(1)), host.report.stacks) == ([], ())
    assert len(of(effects.SignalChild, host.wait(1.5))) == 1
    assert [(stack.request, stack.frames) for stack in host.report.stacks] == [("why", ())]
    assert not of(effects.Send, host.order(1, delay=2)), "it has no loop yet"
    assert effects.Send(1, Order(delay=2)) in host.tell(events.Entered(phase="start"))
    delays = [of(effects.Send, host.order(1, delay=delay)) for delay in (2, 0)]
    assert delays == [[], [effects.Send(1, Order(delay=0))]]


def test_no_trainer_starts_during_an_inquiry_and_that_wait_is_no_hang():
    host = Host()
    host.standby_is_ready()
    todo = host.order(1, order=CheckOrder(inquiry=1)) + host.wait(2 * Deadlines().start)
    assert not of(effects.Assign, todo) and host.report.training.fault is None
    assert of(effects.Assign, host.order(1, order=CheckOrder()))

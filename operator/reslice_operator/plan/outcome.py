"""Judges what the trainers report: the end of the job, a reason to restart in place, or the echo of a loss."""

from dataclasses import dataclass

from reslice._text import shorten
from reslice.protocol import FINISHED_NOTE, Fault
from reslice_operator.api.status import Cause, Phase, Status
from reslice_operator.plan import head
from reslice_operator.plan.observed import Pod
from reslice_operator.plan.signals import RECONNECT_SECONDS, trouble_of, warning_of
from reslice_operator.plan.situation import Situation

_BLAME = ("error", "nonfinite", "indivisible", "crash", "hang", "link")
"""One trainer's fault breaks the others' collectives, so the first kind here that is present is the cause."""


@dataclass(frozen=True)
class Trigger:
    cause: Cause
    detail: str


def finish(situation: Situation, status: Status, phase: Phase, message: str) -> Status:
    return status.but(phase=phase, message=shorten(message), finished_at=situation.now)


def has_succeeded(situation: Situation, status: Status) -> bool:
    """The leader's script ended well, after the final checkpoint. It stays so whatever is lost now."""
    if situation.spec.on_pathways:
        pod = situation.head(status)
        return pod is not None and _has_head_finished(situation, status, pod)
    leaders = situation.speakers(status, status.control.members[:1])[:1]
    return any(heard.report.finished for heard in situation.heard) or any(
        _left_finished_note(pod) or _may_have_finished_unheard(situation, status, pod) for pod in leaders
    )


def _has_head_finished(situation: Situation, status: Status, pod: Pod) -> bool:
    if pod.exit is None or pod.exit.code != 0:
        return False
    if situation.spec.self_managed:  # Many scripts answer SIGTERM by exiting with 0.
        return not warning_of(pod, situation.now)
    # A wrapper shell can exit with 0 after a crash, so the SDK must have said that the script finished.
    report = pod.heard.report if pod.heard else None
    if _left_finished_note(pod) or (report and report.finished):
        return True
    if report and not report.confirms_finish and report.phase == "returned":
        return True  # An older SDK says no more than this.
    was_ready = status.epoch > 0 and head.is_ready(status)
    return was_ready and _may_have_finished_unheard(situation, status, pod)


def _left_finished_note(pod: Pod) -> bool:
    """The kubelet may add a message of its own."""
    return pod.exit is not None and FINISHED_NOTE in pod.exit.message


def _may_have_finished_unheard(situation: Situation, status: Status, pod: Pod) -> bool:
    """An older SDK leaves no note. If it ended while the operator was away, its exit code is all that there is."""
    if status.control.confirms_finish or pod.exit is None or pod.exit.code != 0:
        return False
    in_earshot = pod.heard is not None and situation.now - pod.heard.at < RECONNECT_SECONDS
    return not in_earshot and not warning_of(pod, situation.now)


def conclude(situation: Situation, status: Status) -> Status:
    """Let the other hosts run the rest of their script, then succeed."""
    for pod, fault in faults(situation, status):
        if fault.kind == "error":
            return finish(situation, status, "Failed", f"pod {pod.name}: {fault.message}")
    for pod in situation.observed.pods:
        trouble = trouble_of(pod, situation)
        if pod.heard and pod.heard.report.phase == "returned" and not (trouble and trouble.lost):
            return status
    return finish(situation, status, "Succeeded", "the script has finished")


def faults(situation: Situation, status: Status) -> list[tuple[Pod, Fault]]:
    """Only the current epoch counts: what an older one reports can disturb nothing."""
    if situation.spec.on_pathways:  # But a head that hangs or has failed will never enter the current one.
        pod = situation.head(status)
        if pod and pod.heard and (fault := pod.heard.report.fault) and fault.kind in ("hang", "error"):
            return [(pod, fault)]
    found = [
        (pod, pod.heard.report.fault)
        for pod in situation.speakers(status, status.control.members)
        if pod.heard and pod.heard.report.epoch == status.epoch and pod.heard.report.fault
    ]
    return sorted(found, key=lambda pair: _BLAME.index(pair[1].kind))


def judge(situation: Situation, status: Status) -> tuple[Status, Trigger | None]:
    found = faults(situation, status)
    if not found:
        return status, None
    pod, fault = found[0]
    if fault.kind == "indivisible":
        return status, Trigger("BatchSize", fault.message)
    if fault.kind == "nonfinite":
        return (status, None) if _is_resuming(situation, status, fault) else _roll_back(situation, status, fault)
    if not _all_members_accounted_for(situation, status, fault):
        return status, None
    message = f"pod {pod.name}: {fault.message}"
    if fault.kind == "error":
        return finish(situation, status, "Failed", message), None
    resize, behind = status.control.resize, pod.heard is not None and pod.heard.report.epoch < status.epoch
    if not (behind and resize and resize.cause == "SliceLost"):  # Then it hung on the slice that was lost.
        status = spend_budget(situation, status, message)
    if situation.spec.on_pathways:  # A controller that hangs cannot be told to restart.
        status = head.retire(status, "Released", message)
    return status, Trigger("Hang" if fault.kind == "hang" else "Crash", message)


def _is_resuming(situation: Situation, status: Status, fault: Fault) -> bool:
    """Whether word that the epoch had started may still be on its way. Without it, a resize goes unrecorded."""
    whole = {record.name for record in status.slices if record.healthy} >= set(status.control.members)
    return whole and not status.control.resumed and not _all_members_accounted_for(situation, status, fault)


def _all_members_accounted_for(situation: Situation, status: Status, fault: Fault) -> bool:
    """A fault is the user's only if no member was lost, and each proves that by speaking after it."""
    members = status.control.members
    if situation.spec.on_pathways:
        return True  # The head has probed its slices before reporting.
    states = {record.name: record for record in status.slices}
    if not all(name in states and states[name].alive for name in members):
        return False
    about_to_drain = not status.control.saving and any(states[name].state == "Draining" for name in members)
    if fault.kind != "error" and about_to_drain:
        return False
    heard = [pod.heard for pod in situation.speakers(status, members)]
    first = min(h.fault_at for h in heard if h and h.fault_at is not None and h.report.epoch == status.epoch)
    return all(h and h.at >= first for h in heard)


def spend_budget(situation: Situation, status: Status, message: str) -> Status:
    status = status.noting(last_crash=shorten(message), crashed_at=situation.now)
    if status.restarts >= situation.spec.max_restarts:
        spent = f"\nGiving up: spec.maxRestarts is {situation.spec.max_restarts}."
        return finish(situation, status, "Failed", message + spent)
    return status.but(restarts=status.restarts + 1)


def _roll_back(situation: Situation, status: Status, fault: Fault) -> tuple[Status, Trigger | None]:
    earlier = status.control.nonfinite_step
    if earlier is not None and fault.step <= earlier:
        return finish(situation, status, "Failed", f"{fault.message}, again after a rollback"), None
    # The loss of step n is computed from the state after step n - 1, so that state is suspect too.
    status = status.noting(nonfinite_step=fault.step, ceiling=max(0, fault.step - 2), rollback_epoch=status.epoch + 1)
    # Only the trainers know how far back they will go, so the last checkpoint may be among those they abandon.
    return status.but(checkpoint=None), Trigger("NonFiniteLoss", fault.message)

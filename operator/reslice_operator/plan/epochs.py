"""Turns a change of membership into a new epoch: graceful when the old one is whole, abrupt when it is not."""

from reslice._text import shorten
from reslice_operator.api.status import Resize, Slice, Status
from reslice_operator.plan import drain
from reslice_operator.plan.membership import Candidate, choose
from reslice_operator.plan.outcome import Trigger
from reslice_operator.plan.situation import Situation
from reslice_operator.plan.strikes import is_flapping


def advance(situation: Situation, status: Status, restart: Trigger | None) -> tuple[Status, float | None]:
    records = {record.name: record for record in status.slices}
    status = _follow_handover(situation, status, records)
    stop = reason_to_stop(situation, status)
    chosen, wake_at = _choose(situation, status, records)
    members = () if stop else chosen

    saving = False
    if not members and status.control.unsaved:
        members = _savers(situation, status, records)
        saving = bool(members)
        status = status.noting(unsaved=saving)
    members = tuple(sorted(members, key=lambda name: (records[name].index, name)))

    before = status.control
    if (members, saving) == (before.members, before.saving):
        restart = restart or _unseen_loss(situation, status)
        if not restart:
            if warned := drain.unannounced(situation, status):
                status = _open_resize(situation, status, _warning(warned))
                status = _begin(situation, status, members, saving, abrupt=False)
            return status, wake_at
    status = _open_resize(situation, status, restart or _trigger(status, records, stop, len(members)))
    if saving and members == before.members and not restart:
        return status.noting(saving=True), wake_at  # An order to the running epoch, not a new one.
    return _begin(situation, status, members, saving, restart is not None), wake_at


def reason_to_stop(situation: Situation, status: Status) -> Trigger | None:
    spec, head = situation.spec, status.control.head
    if spec.suspend:
        return Trigger("Suspended", "spec.suspend is set")
    if head and head.warning and spec.checkpoint:
        return Trigger("SliceWarned", f"the Pathways head must move: {head.warning}")
    # Without a good checkpoint a new JobSet would lose steps, so the job stays as it is.
    if head and head.workers != spec.slices.total and not status.control.save_error:
        return Trigger("Scaled", f"Pathways needs a new JobSet for {spec.slices.total} slices")
    return None


def _unseen_loss(situation: Situation, status: Status) -> Trigger | None:
    """The Pathways head lost a slice although no member was lost: its mesh need not be the members' Jobs."""
    reports = situation.roll_call(status, status.control.members) or ()
    if any(report.ahead for report in reports):
        return Trigger("SliceLost", "the head lost a slice, which has come back since")
    if any(report.mesh_broken for report in reports):
        return Trigger("SliceLost", "a slice that the head was training on does not answer its probe")
    return None


def _warning(record: Slice) -> Trigger:
    return Trigger("SliceWarned", f"slice {record.index}: {record.reason}")


def _alive(names: tuple[str, ...], records: dict[str, Slice]) -> tuple[str, ...]:
    return tuple(name for name in names if name in records and records[name].alive)


def _follow_handover(situation: Situation, status: Status, records: dict[str, Slice]) -> Status:
    handover, resize = status.control.handover, status.control.resize
    if not handover or situation.roll_call(status, handover):
        return status.noting(handover=())
    if _alive(handover, records) == handover:
        reports = [pod.heard.report for pod in situation.speakers(status, handover) if pod.heard]
        broken = any(report.broke_off and report.epoch == status.epoch for report in reports)
        return status.noting(handover=()) if broken else status
    detail = "a slice was lost before it reached a step boundary"
    return status.noting(handover=(), resize=resize and resize.but(cause="SliceLost", detail=detail))


def _choose(situation: Situation, status: Status, records: dict[str, Slice]) -> tuple[tuple[str, ...], float | None]:
    control = status.control
    training = () if control.saving else control.members
    taken = set(training)
    # Members that are still importing their next trainer would stand still until it is ready.
    standing_by = all(pod.heard.report.ready for pod in situation.speakers(status, training) if pod.heard)
    survivors = tuple(name for name in training if name in records and records[name].healthy)
    choice = choose(
        sizes=situation.sizes(status),
        survivors=len(survivors),
        size_before=len(training),
        candidates=[
            Candidate(s.name, s.joins_at or 0, s.holds_state, is_flapping(situation, s))
            for s in status.slices
            if s.healthy and s.name not in taken
        ],
        settle=situation.spec.slices.settle_seconds,
        now=situation.now,
        may_grow=not training or (control.resumed and standing_by),  # Growth must not starve a recovery.
    )
    return survivors[: choice.keep] + choice.joiners, choice.wake_at


def _savers(situation: Situation, status: Status, records: dict[str, Slice]) -> tuple[str, ...]:
    """Who checkpoints before the job stops or waits. Any slice with the state will do, a warned one too."""
    control = status.control
    reports = situation.roll_call(status, control.members)
    if control.saving and reports and all(report.phase == "paused" for report in reports):
        return ()
    return _alive(control.members, records) or tuple(s.name for s in status.slices if s.alive and s.holds_state)


def _trigger(status: Status, records: dict[str, Slice], stop: Trigger | None, size: int) -> Trigger:
    members = [records[name] for name in status.control.members if name in records]
    if lost := [record for record in members if not record.alive]:
        return Trigger("SliceLost", f"slice {lost[0].index}: {lost[0].reason}")
    if warned := [record for record in members if not record.healthy]:
        return _warning(warned[0])
    if len(members) < len(status.control.members):
        return Trigger("SliceLost", "the Pathways JobSet was replaced")
    if stop:
        return stop
    if size > len(members):
        return Trigger("Growth", f"{size} slices are ready")
    return Trigger("Scaled", f"{len(members)} slices are no longer allowed")


def _open_resize(situation: Situation, status: Status, trigger: Trigger) -> Status:
    """Epochs that follow each other with no step between them make one resize."""
    control = status.control
    cause = {"cause": trigger.cause, "detail": shorten(trigger.detail, 300)}
    if control.resize:
        interrupted = trigger.cause == "SliceLost" and control.resize.cause in ("Growth", "Scaled")
        return status.noting(resize=control.resize.but(**cause)) if interrupted else status
    if not control.size:
        return status  # The job has yet to take a step.
    opened = {"time": situation.now, "step": status.step, "from": control.size, "epoch": status.epoch + 1}
    return status.noting(resize=Resize.model_validate(opened | cause))


def _begin(situation: Situation, status: Status, members: tuple[str, ...], saving: bool, abrupt: bool) -> Status:
    control, spec = status.control, situation.spec
    leaving = control.handover or control.members
    whole = _alive(leaving, {record.name: record for record in status.slices}) == leaving
    joiners = set(members) - set(control.members)
    slices = tuple(s.but(holds_state=True) if s.name in joiners else s for s in status.slices)
    return status.but(epoch=status.epoch + 1, slices=slices).noting(
        members=members,
        saving=saving,
        resumed=False,
        handover=leaving if whole and not abrupt and not spec.self_managed else (),
        unsaved=control.unsaved or bool(members and spec.checkpoint),
    )

"""Keeps `max + spares` slices on order: releases those that are done with, and names their replacements."""

import base64
import hashlib
from collections import Counter

from reslice_operator.api import WORKER_JOB
from reslice_operator.api.status import Head, Slice, Status
from reslice_operator.plan import drain, head
from reslice_operator.plan.epochs import reason_to_stop
from reslice_operator.plan.situation import Situation

_NAME_PREFIX = {"MultiController": 24, "Pathways": 15}
"""With all suffixes, a pod's name must fit in 63 characters. So must a Pathways label that has the name twice."""


def restock(situation: Situation, status: Status) -> Status:
    control = status.control
    stop = reason_to_stop(situation, status)
    if stop and not (control.members or control.handover or holds_only_copy(status)):
        jobset = situation.jobset(status)
        if situation.spec.suspend or not (jobset and jobset.suspended and stop.cause == "SliceWarned"):
            status = head.retire(status, "Released", stop.detail)
    if _is_wedged(situation, status):
        status = head.retire(status, "Released", "too few slices have answered the head's probe for too long")
    status = drain.advance(situation, status)
    if not drain.applies(situation, status):
        status = status.but(slices=tuple(_release_if_drained(situation, status, s) for s in status.slices))
    if situation.spec.suspend:
        return status
    return _stock_workers(situation, status) if situation.spec.on_pathways else _stock_jobsets(situation, status)


def holds_only_copy(status: Status) -> bool:
    return bool(status.control.save_error) and any(record.alive and record.holds_state for record in status.slices)


def _is_wedged(situation: Situation, status: Status) -> bool:
    """An unresponsive Pathways slice cannot be replaced by itself, but the whole JobSet can."""
    silent = [record for record in status.slices if record.state == "Unresponsive"]
    if not silent or status.control.members or (status.reached_step and not situation.spec.checkpoint):
        return False
    # The timeline lacks this plan's changes, and those that are long past.
    since = {c.index: c.time if c.state == "Unresponsive" else situation.now for c in status.timeline}
    resize = status.control.resize
    began = max(situation.observed.listening_since, resize.time if resize else 0)
    in_time = sum(situation.now - max(since.get(s.index, 0), began) <= situation.deadlines.start for s in silent)
    healthy = sum(record.healthy for record in status.slices)
    return healthy + in_time < min(situation.sizes(status), default=0) <= healthy + len(silent)


def _is_needed(status: Status, record: Slice) -> bool:
    control = status.control
    if record.name in control.members or record.name in control.handover:
        return True
    if not record.holds_state:
        return False
    if control.members:
        return True  # The new members may be fetching the state from it.
    saved = status.checkpoint is not None and status.checkpoint.step >= status.step
    return not saved and not any(other.healthy and other.trained for other in status.slices)


def _awaits_queue(situation: Situation, status: Status, record: Slice) -> bool:
    jobset = situation.jobset(status, record)
    return bool(jobset and jobset.suspended)


def _release_if_drained(situation: Situation, status: Status, record: Slice) -> Slice:
    if record.state != "Draining" or _is_needed(status, record) or _awaits_queue(situation, status, record):
        return record
    return record.but(state="Released", holds_state=False)


def jobset_name(job: str, uid: str, serial: int, runtime: str = "MultiController") -> str:
    """A name that this job, or an earlier one of the same name, has never used."""
    digest = hashlib.sha256(f"{uid}/{serial}".encode()).digest()
    return f"{job[: _NAME_PREFIX[runtime]].rstrip('-')}-{base64.b32encode(digest).decode().lower()[:6]}"


def _next_name(situation: Situation, status: Status) -> tuple[str, Status]:
    observed, serial = situation.observed, status.control.serial
    return jobset_name(observed.name, observed.uid, serial, situation.spec.runtime), status.noting(serial=serial + 1)


def _stock_jobsets(situation: Situation, status: Status) -> Status:
    """A draining slice does not count, so that its replacement is on its way before it goes."""
    total = situation.spec.slices.total
    stock = [s for s in status.slices if not s.ended and (s.state != "Draining" or _awaits_queue(situation, status, s))]
    members = set(status.control.members)
    idle = [s for s in stock if s.name not in members]
    uses = Counter(s.index for s in stock)
    idle.sort(key=lambda s: (s.holds_state, -uses[s.index], s.healthy, -s.index))
    surplus = idle[: max(0, len(stock) - total)]
    dropped = {s.name for s in surplus if not _is_needed(status, s)}
    records = [
        s.but(state="Released", reason="the job was scaled down", holds_state=False) if s.name in dropped else s
        for s in status.slices
    ]
    free = sorted(set(range(total)) - {s.index for s in stock})
    for index in free[: max(0, total - len(stock))]:
        name, status = _next_name(situation, status)
        records.append(Slice(name=name, index=index, reason="it is being created"))
    return status.but(slices=tuple(sorted(records, key=lambda s: s.index)))


def _stock_workers(situation: Situation, status: Status) -> Status:
    """JobSet creates a deleted Job again under the same name, so here a replacement is only a new record."""
    current = status.control.head
    if current is None:
        name, status = _next_name(situation, status)
        current = Head(job_set=name, workers=situation.spec.slices.total)
    listed = {record.name for record in status.slices}
    new = [
        Slice(name=name, index=index, reason="it is being created")
        for index in range(current.workers)
        if (name := f"{current.job_set}-{WORKER_JOB}-{index}") not in listed
    ]
    return status.but(slices=tuple(sorted([*status.slices, *new], key=lambda s: s.index))).noting(head=current)

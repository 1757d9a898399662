"""The health of Pathways' worker slices. They send no reports, so the head's probe is the evidence."""

from collections.abc import Mapping

from reslice_operator.api.status import Slice, Status
from reslice_operator.plan.actions import Action, ReplaceWorker, StopHost
from reslice_operator.plan.health import slice_states
from reslice_operator.plan.health.hosts import Health
from reslice_operator.plan.inputs import PlanInputs
from reslice_operator.plan.runtimes.pathways import controller, drain

_GRACE = 1
"""A worker may answer the probe throughout its grace period, and the head must not count on it."""


def update(inputs: PlanInputs, status: Status) -> Status:
    """Workers run none of the user's code, so losing one never counts as a restart."""
    healths = {record.name: _health_of(inputs, status, record) for record in status.slices if not record.ended}
    return slice_states.update(inputs, status, healths, _silent(inputs, status, healths))[0]


def _health_of(inputs: PlanInputs, status: Status, record: Slice) -> Health:
    health, group = slice_states.health_of(inputs, status, record), inputs.group(status, record)
    if health.verdict == "warned" and not inputs.traits.reports:
        return Health("ready", fingerprint=record.fingerprint)  # Nothing can ask such a script to stop using it.
    if group is None or record.fingerprint is not None:
        return health
    exits = [host.exit for host in group.hosts if host.exit]
    if health.crash and exits and not any(end.exceeded == "node" for end in exits):
        return Health("starting", health.reason)  # It is restarted in place, with a back-off that a new slice lacks.
    if health.verdict == "ready" and not controller.is_ready(status):
        return Health("starting", f"waiting for the Pathways head: {controller.health_of(inputs, status).reason}")
    if health.verdict == "ready" and drain.has_lingering_predecessor(inputs, group):
        return Health("starting", "a worker of the slice that it replaces is still running")
    return health


def _silent(inputs: PlanInputs, status: Status, healths: Mapping[str, Health]) -> set[str]:
    """The slices to blame for devices that do not answer the head's probe.

    Pathways may number the slices differently, so only the count of silent slices is trusted. Each slice that the
    backend shows to be down explains one of them, so that one failure never drops two slices.
    """
    head, record = inputs.controller_host(status), status.control.controller
    if head is None or record is None or not inputs.traits.reports:
        return set()
    up = [s for s in status.slices if s.name in healths and healths[s.name].verdict in ("ready", "warned")]
    if head.heard is None:  # The operator has restarted, and only the head can say that a slice has begun to answer.
        return {s.name for s in up if not s.alive}
    reported = set(head.heard.report.probe.unresponsive)
    unexplained = len(reported) - (record.workers - len(up))
    # Blaming a warned slice ends it at once. Another may be the silent one, and this one may have the only copy.
    # So it is blamed only when no slice answers.
    spared = {s.name for s in up if healths[s.name].verdict == "warned"}
    up.sort(key=lambda s: (s.fingerprint is not None, s.name in spared, s.index not in reported, s.healthy))
    blamed = {s.name for s in up[: max(0, unexplained)]}
    return blamed if unexplained >= len(up) else blamed - spared


def are_stuck(inputs: PlanInputs, status: Status) -> bool:
    """Whether only a new head can help. An unresponsive slice cannot be told from the others and replaced alone."""
    silent = [record for record in status.slices if record.state == "Unresponsive"]
    if not silent or status.members or (status.reached_step and not inputs.spec.checkpoint):
        return False
    # The timeline lacks this plan's changes, and those that are long past.
    since = {c.index: c.time if c.state == "Unresponsive" else inputs.now for c in status.timeline}
    resize = status.control.epoch.resize
    began = max(inputs.observed.listening_since, resize.time if resize else 0)
    in_time = sum(inputs.now - max(since.get(s.index, 0), began) <= inputs.deadlines.start for s in silent)
    healthy = sum(record.healthy for record in status.slices)
    return healthy + in_time < min(inputs.sizes(status), default=0) <= healthy + len(silent)


def replace_ended(inputs: PlanInputs, status: Status) -> list[Action]:
    needed: list[Action] = []
    for record in status.slices:
        if record.ended and record.uid and (group := inputs.group(status, record)) and not group.deleting:
            # The hosts go first, because a grace period that has begun cannot be shortened.
            hosts = [host for host in inputs.observed.hosts if host.slice_uid == group.uid and host.deadline is None]
            needed += [*(StopHost(host.name, host.uid, _GRACE) for host in hosts), ReplaceWorker(group.name, group.uid)]
    return needed

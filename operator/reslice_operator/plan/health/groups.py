"""Judges a group of hosts that start and fail together: a slice, or a controller."""

import hashlib
from collections.abc import Sequence

from reslice.protocol.text import shorten
from reslice_operator.plan.health.hosts import Health, silence, trouble_of
from reslice_operator.plan.inputs import PlanInputs
from reslice_operator.plan.observed import Group, Host

_MAX_REASON = 360
_WARNED_START_SECONDS = 60.0
"""A group that starts on a warned node is replaced only after this long, because the next may land there too."""


def short_reason(reason: str) -> str:
    """Each of a thousand slices may carry a traceback, and the status has a size limit."""
    return shorten(reason, _MAX_REASON)


def _fingerprint(hosts: Sequence[Host]) -> str:
    """This is stored, so an upgrade that changed it would lose every slice."""
    identity = [(host.uid, host.restarts, host.node and host.node.uid) for host in hosts]
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]


def examine(inputs: PlanInputs, group: Group, fingerprint: str | None, *, is_controller: bool = False) -> Health:
    """`fingerprint` is the one with which the group became ready, if it has."""
    troubles = [trouble for host in group.hosts if (trouble := trouble_of(inputs, host))]
    if fatal := [trouble for trouble in troubles if trouble.verdict == "lost"]:
        return max(fatal, key=lambda trouble: trouble.crash)
    reports = inputs.traits.reports and (is_controller or not inputs.traits.has_controller)  # Workers never do.
    if fingerprint is None:
        if group.failure:
            return Health("lost", group.failure)
        if troubles:
            overdue = inputs.now - min(host.created for host in group.hosts) > _WARNED_START_SECONDS
            return Health("lost" if overdue else "starting", troubles[0].reason)
        return _starting(inputs, group.hosts, reports=reports, is_controller=is_controller)
    if _fingerprint(group.hosts) != fingerprint:
        return Health("lost", "one of its hosts or nodes is gone, or was restarted")
    for host in group.hosts:  # After a restart of the operator, a frozen host has never been heard.
        if reports and host.heard is None and (reason := silence(inputs, host)):
            return Health("lost", reason)
    return troubles[0] if troubles else Health("ready", fingerprint=fingerprint)


def _starting(inputs: PlanInputs, hosts: Sequence[Host], *, reports: bool, is_controller: bool) -> Health:
    size = 1 if is_controller else inputs.spec.shape.hosts
    stopped = [host for host in hosts if not host.running or host.node is None]
    unready = [host for host in hosts if reports and not (host.heard and host.heard.report.ready)]
    if stopped:
        reason = next((host.blocked for host in stopped if host.blocked), f"{stopped[0]} is starting")
    elif len(hosts) < size:
        reason = f"{len(hosts)} of {size} hosts exist"
    elif unready:
        reason = f"{unready[0]} has not reported ready"
    else:
        return Health("ready", fingerprint=_fingerprint(hosts))

    began = min((host.scheduled_at for host in hosts if host.scheduled_at), default=inputs.now)
    late = inputs.waited_since(began) > inputs.deadlines.start
    # Once a controller has been heard, it may stay unready for as long as its workers are missing.
    if not late or (is_controller and unready and unready[0].heard):
        return Health("starting", reason)
    # With a node for every host, capacity is not the cause. The image, an init container or the script is.
    is_placed = len(hosts) == size and all(host.node and not host.node.unreachable for host in hosts)
    limit = f"{inputs.deadlines.start:g} s"
    limit = f"timeouts.startSeconds ({limit})" if inputs.terms.has_manifest else limit
    reason = f"not ready after {limit}: {reason}"
    return Health("lost", reason, crash=is_placed)

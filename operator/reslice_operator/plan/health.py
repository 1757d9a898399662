"""The health of a group of pods that lives and dies as one: a slice, or the Pathways head."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from reslice._text import shorten
from reslice_operator.plan.observed import Job, Pod
from reslice_operator.plan.signals import silence_since, trouble_of
from reslice_operator.plan.situation import Situation

_MOST_REASON = 360
_DOOMED_FOR = 60.0
"""A group that starts on a warned node is replaced only after this long, as the next may land there too."""


@dataclass(frozen=True)
class Health:
    verdict: Literal["starting", "ready", "warned", "lost"]
    reason: str = ""
    crash: bool = False
    fingerprint: str | None = None


def abridged(reason: str) -> str:
    """Each of a thousand slices may carry a traceback, and the status must fit in etcd."""
    return shorten(reason, _MOST_REASON)


def fingerprint(pods: Sequence[Pod]) -> str:
    identity = [(pod.uid, pod.restarts, pod.node and pod.node.uid) for pod in pods]
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]


def examine(situation: Situation, job: Job | None, size: int, known: str | None, *, speaks: bool) -> Health:
    """`known` is the group's fingerprint if it has been ready. `speaks` is whether its pods send reports."""
    pods = job.hosts if job else ()
    troubles = [trouble for pod in pods if (trouble := trouble_of(pod, situation))]
    if losses := [trouble for trouble in troubles if trouble.lost]:
        worst = max(losses, key=lambda trouble: trouble.crash)
        return Health("lost", worst.reason, crash=worst.crash)
    if known is None:
        if job and job.failed:
            return Health("lost", f"Job {job.name} failed")
        if troubles:
            doomed = situation.now - min(pod.created for pod in pods) > _DOOMED_FOR
            return Health("lost" if doomed else "starting", troubles[0].reason)
        return _starting(situation, pods, size, speaks)
    if fingerprint(pods) != known:
        return Health("lost", "one of its pods or nodes is gone, or was restarted")
    for pod in pods:  # After a restart of the operator, a frozen pod has never been heard.
        if speaks and pod.heard is None and (reason := silence_since(pod.name, 0, situation)):
            return Health("lost", reason)
    return Health("warned", troubles[0].reason) if troubles else Health("ready", fingerprint=known)


def _starting(situation: Situation, pods: Sequence[Pod], size: int, speaks: bool) -> Health:
    idle = [pod for pod in pods if not pod.running or pod.node is None]
    mute = [pod for pod in pods if speaks and not (pod.heard and pod.heard.report.ready)]
    if idle:
        reason = next((pod.blocked for pod in idle if pod.blocked), f"pod {idle[0].name} is starting")
    elif len(pods) < size:
        reason = f"{len(pods)} of {size} pods exist"
    elif mute:
        reason = f"pod {mute[0].name} has not reported ready"
    else:
        return Health("ready", fingerprint=fingerprint(pods))

    began = min((pod.scheduled_at for pod in pods if pod.scheduled_at), default=situation.now)
    late = situation.now - max(began, situation.observed.listening_since) > situation.deadlines.start
    # A Pathways head that is heard but not ready is waiting for workers, which is no fault of its own.
    if not late or (situation.spec.on_pathways and mute and mute[0].heard):
        return Health("starting", reason)
    all_running = not idle and len(pods) == size
    return Health("lost", f"not ready after {situation.deadlines.start:g} s: {reason}", crash=all_running)

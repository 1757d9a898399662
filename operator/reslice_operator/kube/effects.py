"""Carries out a plan's actions, and posts its Events."""

import logging
import time

from reslice._text import shorten
from reslice_operator import api
from reslice_operator.api.model import format_time
from reslice_operator.api.spec import Spec
from reslice_operator.api.status import Status
from reslice_operator.kube.client import EVENTS, JOBS, JOBSETS, PODS, TRAINING_JOBS, ApiError, Kube
from reslice_operator.manifests.jobset import render
from reslice_operator.manifests.trainer import Endpoint, Owner
from reslice_operator.plan.actions import Action, Create
from reslice_operator.plan.events import Event

_log = logging.getLogger(__name__)
_RESOURCES = {"JobSet": JOBSETS, "Job": JOBS, "Pod": PODS, api.KIND: TRAINING_JOBS}
_MOST_EVENT_TEXT = 1024


async def perform(kube: Kube, action: Action, spec: Spec, owner: Owner, endpoint: Endpoint) -> None:
    if not isinstance(action, Create):
        path = _RESOURCES[action.kind].path(owner.namespace, action.name)
        await kube.delete(path, action.uid, force=action.kind == "Pod" and action.grace is None, grace=action.grace)
        return
    body = render(spec, owner, action, endpoint)
    try:
        # Strict, so that a misspelt field in the pod template is refused and not silently pruned.
        await kube.request("POST", JOBSETS.path(owner.namespace), body, query={"fieldValidation": "Strict"})
    except ApiError as error:
        if error.status != 409:
            raise


async def announce(kube: Kube, owner: Owner, event: Event, status: Status) -> None:
    fields = {
        "namespace": owner.namespace,
        "job": owner.name,
        "reason": event.reason,
        "epoch": status.epoch,
        "step": status.step,
    }
    if event.reason in ("Resized", "Succeeded", "Failed"):
        fields["goodput"] = status.goodput.to_json()
    if event.reason == "Resized":
        fields["resize"] = status.resizes[-1].to_json()
    _log.log(logging.WARNING if event.warning else logging.INFO, "%s", event.message, extra={"fields": fields})

    now = format_time(int(time.time()))
    subject = {"apiVersion": api.API_VERSION, "kind": api.KIND, "name": owner.name, "uid": owner.uid}
    body = {
        "metadata": {"name": f"{owner.name}.{time.time_ns():x}"},
        "involvedObject": subject | {"namespace": owner.namespace},
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": shorten(event.message, _MOST_EVENT_TEXT),
        "source": {"component": "reslice"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await kube.request("POST", EVENTS.path(owner.namespace), body)
    except ApiError as error:
        _log.warning("cannot post an Event: %s", error, extra={"fields": fields})

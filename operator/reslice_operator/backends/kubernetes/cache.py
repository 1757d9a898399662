"""The operator's picture of the cluster, fed by watches, by resyncs and by its own writes, in any order."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from reslice_operator.api import JOB_UID_LABEL
from reslice_operator.api.model import Json
from reslice_operator.backends.kubernetes import views
from reslice_operator.backends.kubernetes.client import JOBS, JOBSETS, NODES, PODS, TRAINING_JOBS, Resource
from reslice_operator.backends.kubernetes.node_signals import WITHOUT_VALUE, NodeSignals
from reslice_operator.backends.kubernetes.views import Node, Pod, PodGroup
from reslice_operator.plan.observed import Obstacle

_log = logging.getLogger(__name__)
WATCHED = {TRAINING_JOBS: None, NODES: None, JOBSETS: JOB_UID_LABEL, JOBS: JOB_UID_LABEL, PODS: JOB_UID_LABEL}
"""Each watched resource, with the label that the API server filters it by."""
_VIEWS: dict[Resource, Callable[[Json], object]] = {JOBSETS: views.jobset, JOBS: views.job, PODS: views.pod}
_MAX_TOMBSTONES = 20_000


@dataclass(frozen=True, slots=True)
class Entry:
    version: int
    view: Any
    namespace: str | None = None
    job: str | None = None
    parent: str | None = None


class Cache:
    def __init__(self, wake: Callable[[str, bool], None], signals: NodeSignals = WITHOUT_VALUE) -> None:
        """`wake` is called with the UID of each job that a change concerns, and whether it may end an epoch."""
        self.entries: dict[Resource, dict[str, Entry]] = {resource: {} for resource in WATCHED}
        self._wake, self._signals = wake, signals
        self._nodes: dict[str, Node] = {}
        self._filed: defaultdict[tuple[Resource, str], dict[str, Entry]] = defaultdict(dict)
        """The entries by UID, under each of their `_keys`."""
        self._tombstones: dict[str, None] = {}
        self.stuck: Mapping[str, Obstacle] = {}
        """Why a queue will not admit these JobSets, by UID. A job that waits is planned again every few seconds."""

    def put(self, resource: Resource, body: Json) -> None:
        metadata = body["metadata"]
        uid, version = metadata["uid"], int(metadata["resourceVersion"])
        old = self.entries[resource].get(uid)
        if uid in self._tombstones or (old and old.version >= version):
            return
        try:
            entry = self._entry(resource, body, old)
        except Exception as error:  # Users write much of these objects, and one must not stop the others' jobs.
            path = resource.path(metadata.get("namespace"), metadata["name"])
            _log.warning("ignoring a change to %s, which cannot be read: %r", path, error)
            return
        self.entries[resource][uid] = entry
        if old is None or replace(old, version=version) != entry:
            self._index(resource, uid, old, entry)

    def _entry(self, resource: Resource, body: Json, old: Entry | None) -> Entry:
        metadata = body["metadata"]
        uid, version = metadata["uid"], int(metadata["resourceVersion"])
        if resource == NODES:
            return Entry(version, views.node(body, old.view if old else None, time.time(), self._signals))
        if resource == TRAINING_JOBS:
            return Entry(version, body | {"metadata": metadata | {"managedFields": None}}, job=uid)
        owners = [owner["uid"] for owner in metadata.get("ownerReferences", ()) if owner.get("controller")]
        job = metadata.get("labels", {}).get(JOB_UID_LABEL)
        return Entry(version, _VIEWS[resource](body), metadata["namespace"], job, next(iter(owners), None))

    def drop(self, resource: Resource, uid: str) -> None:
        self._tombstones[uid] = None
        if len(self._tombstones) > _MAX_TOMBSTONES:
            del self._tombstones[next(iter(self._tombstones))]
        if old := self.entries[resource].pop(uid, None):
            self._index(resource, uid, old, None)

    def _index(self, resource: Resource, uid: str, old: Entry | None, new: Entry | None) -> None:
        if resource == NODES:
            self._index_node(uid, old, new)
            return
        for key in _keys(resource, old) if old else ():
            del self._filed[key][uid]
            if not self._filed[key]:
                del self._filed[key]
        if new:
            for key in _keys(resource, new):
                self._filed[key][uid] = new
        running = resource == PODS and any(entry.view.running for entry in (old, new) if entry)
        for job in {entry.job for entry in (old, new) if entry and entry.job}:
            self._wake(job, running or resource == TRAINING_JOBS)

    def _index_node(self, uid: str, old: Entry | None, new: Entry | None) -> None:
        name = next(entry.view.name for entry in (new, old) if entry)
        if new:
            self._nodes[name] = new.view
        elif name in self._nodes and self._nodes[name].uid == uid:
            del self._nodes[name]
        for job in {pod.job for pod in self._filed.get((NODES, name), {}).values() if pod.job}:
            self._wake(job, True)

    def was_deleted(self, uid: str) -> bool:
        job = self.training_job(uid)
        return uid in self._tombstones or (job is not None and "deletionTimestamp" in job["metadata"])

    def training_job(self, uid: str) -> Json | None:
        entry = self.entries[TRAINING_JOBS].get(uid)
        return entry.view if entry else None

    def owned_by(self, uid: str, namespace: str) -> tuple[list[PodGroup], list[Pod]]:
        """A job's JobSets and pods. Anyone can copy a label, so only owner references put a pod in a slice."""

        def owned(resource: Resource) -> list[Entry]:
            return [e for e in self._filed.get((resource, uid), {}).values() if e.namespace == namespace]

        pods: defaultdict[str | None, list[Pod]] = defaultdict(list)
        for entry in owned(PODS):
            pod = entry.view
            pods[entry.parent].append(replace(pod, node=self._nodes.get(pod.node_name)))
        jobs: defaultdict[str | None, dict[str, PodGroup]] = defaultdict(dict)
        for entry in sorted(owned(JOBS), key=lambda entry: entry.version):
            jobs[entry.parent][entry.view.name] = replace(entry.view, hosts=tuple(pods.get(entry.view.uid, ())))
        ours = [entry.view for entry in owned(JOBSETS) if entry.parent == uid]
        jobsets = [replace(jobset, workers=jobs[jobset.uid], obstacle=self.stuck.get(jobset.uid)) for jobset in ours]
        return jobsets, [pod for group in pods.values() for pod in group]


def _keys(resource: Resource, entry: Entry) -> list[tuple[Resource, str]]:
    """An object is filed under its kind and its job. A pod is filed under its node too."""
    node = entry.view.node_name if resource == PODS else None
    return [(kind, name) for kind, name in ((resource, entry.job), (NODES, node)) if name]

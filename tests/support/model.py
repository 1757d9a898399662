"""A toy cluster around the real planner: it carries out actions, and its agents obey directives at once."""

import dataclasses
import itertools
from dataclasses import dataclass, field

from reslice.protocol import Address, Report, Resumed, Transfer
from reslice_operator.api.requests import Requests
from reslice_operator.api.status import Status
from reslice_operator.backends.kubernetes import observation
from reslice_operator.backends.kubernetes.views import Node, Pod, PodGroup
from reslice_operator.plan.actions import Create, Delete
from reslice_operator.plan.observed import Exit, Heard, Observed
from reslice_operator.plan.planner import plan
from tests.support.manifests import edited
from tests.support.manifests import spec as make_spec
from tests.support.messages import changed

START = 1_800_000_000.0


def observed(spec, jobsets, pods, now, listening_since):
    """What the Kubernetes backend makes of these objects, and of what their pods have said."""
    heard = {pod.uid: pod.heard for pod in pods if pod.heard}
    groups, hosts = observation.observe(spec, jobsets.values(), pods, heard, now)
    return Observed("job", "uid", 1, START, groups, hosts, listening_since)


@dataclass
class ToySlice:
    uid: str
    avoid: tuple
    suspended: bool = False
    pod: Pod | None = None
    frozen: bool = False
    history: list = field(default_factory=list)


class Toy:
    """MultiController, with one host to a slice."""

    def __init__(self, room=99, queued=False, **spec):
        self.spec, self.room, self.queued = make_spec(**spec), room, queued
        self.now = self.listening_since = START
        self.status, self.slices, self.events, self.writes = Status(), {}, [], 0
        self.step, self.last, self.saves_fail = 0, None, False
        self.bad_nodes, self.listed_nodes, self.requests = set(), frozenset(), Requests()
        self._ids = itertools.count()

    def observe(self):
        jobsets = {
            name: PodGroup(
                name, s.uid, queued=s.suspended, workers={name: PodGroup(name, s.uid, (s.pod,) if s.pod else ())}
            )
            for name, s in self.slices.items()
        }
        pods = tuple(s.pod for s in self.slices.values() if s.pod)
        seen = observed(self.spec, jobsets, pods, self.now, self.listening_since)
        return dataclasses.replace(seen, requests=self.requests, bad_nodes=self.listed_nodes)

    def plan(self, act=True):
        self.last = plan(self.spec, self.observe(), self.status, self.now)
        if self.last.status is not self.status:
            self.writes += 1
            self.status = Status.from_json(self.last.status.to_json())  # As etcd would give it back.
        self.events += self.last.events
        for action in self.last.actions if act else ():
            if isinstance(action, Create):
                self.slices.setdefault(action.name, ToySlice(f"js{next(self._ids)}", action.avoid, self.queued))
            elif isinstance(action, Delete):
                del self.slices[action.name]
        return self.status

    def schedule(self):
        taken = {s.pod.node_name for s in self.slices.values() if s.pod and s.pod.node}
        free = (f"node{i}" for i in itertools.count() if f"node{i}" not in taken | self.bad_nodes)
        for s in self.slices.values():
            if s.suspended or (s.pod and s.pod.node):
                continue
            uid = s.pod.uid if s.pod else f"pod{next(self._ids)}"
            s.pod = Pod(uid, uid, created=self.now, unschedulable=True, blocked="0/3 nodes are available")
            if len(taken) < self.room:
                taken.add(node := next(free))
                report = Report(job="uid", ready=True, address=Address(host=uid, port=1))
                s.pod = Pod(
                    uid,
                    uid,
                    created=self.now,
                    node_name=node,
                    scheduled_at=self.now,
                    running=True,
                    node=Node(node, node),
                    heard=Heard(report, self.now),
                )

    def agents_obey(self, train=True):
        live = [s for s in self.slices.values() if s.pod and s.pod.running and not s.frozen]
        directives = self.last.directives if self.last else None
        whole = directives and directives.ranks and set(directives.ranks) <= {s.pod.uid for s in live}
        whole = whole and not any(
            s.pod.heard and s.pod.heard.report.training.fault and s.pod.heard.report.epoch == directives.epoch
            for s in live
        )
        before = self.step
        self.step += bool(whole and train and directives.common and not directives.common.save)
        for s in live:
            report = s.pod.heard.report if s.pod.heard else s.history[-1]
            directive = directives.for_host(s.pod.uid) if directives and s.pod.uid in directives.admitted else None
            changes = {}
            if directive and directive.epoch > report.epoch:
                changes = {
                    "epoch": directive.epoch,
                    "phase": "idle",
                    "resumed": None,
                    "fault": None,
                    "step": None,
                }
            if directive and whole and directive.rank is not None:
                if directive.save and self.saves_fail:
                    changes |= {"phase": "paused", "step": self.step, "save_error": "disk full"}
                elif directive.save:
                    save = Transfer(kind="save", step=self.step, gigabytes=1, seconds=1)
                    changes |= {"phase": "paused", "step": self.step, "save": save}
                elif train:
                    resumed = changes.get("resumed", report.training.resumed) or Resumed(step=before, source="snapshot")
                    changes |= {"phase": "step", "step": self.step, "resumed": resumed}
            s.history = [changed(report, **changes)]
            fault_at = s.pod.heard.fault_at if s.pod.heard and s.history[0].training.fault else None
            s.pod = dataclasses.replace(s.pod, heard=Heard(s.history[0], self.now, fault_at))

    def run(self, seconds=1.0, train=True):
        for _ in range(round(seconds * 4)):
            self.now += 0.25
            self.schedule()
            self.agents_obey(train)
            self.plan()
        return self.status

    def start(self):
        self.run(self.spec.slices.settle_seconds * 7 + 2)  # Long enough for no loss to count as a flap.
        return self

    def at(self, index):
        return self.slices[next(s.name for s in self.status.slices if s.index == index and not s.ended)]

    def change_pod(self, index, **changes):
        self.at(index).pod = dataclasses.replace(self.at(index).pod, **changes)

    def change_node(self, index, **changes):
        self.change_pod(index, node=dataclasses.replace(self.at(index).pod.node, **changes))

    def say(self, index, **changes):
        report = changed(self.at(index).pod.heard.report, **changes)
        self.change_pod(index, heard=Heard(report, self.now, self.now if report.training.fault else None))

    def kill(self, index, code=137, **why):
        self.change_pod(index, exit=Exit(code, **why), running=False)

    def restart_operator(self):
        self.listening_since, self.last = self.now, None
        for s in self.slices.values():
            if s.pod and s.pod.heard:
                s.history, s.pod = [s.pod.heard.report], dataclasses.replace(s.pod, heard=None)

    def edit(self, **changes):
        slices = edited(self.spec.slices, **changes.pop("slices", {}))
        self.spec = edited(self.spec, slices=slices, **changes)

    def states(self):
        return [record.state for record in self.status.slices if not record.ended]

    def sizes(self):
        return [(resize.from_, resize.to) for resize in self.status.resizes]

    def condition(self, kind):
        return next(condition for condition in self.status.conditions if condition.type == kind)

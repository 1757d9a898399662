"""Kubernetes: it carries out the planner's actions, starts pods while there is room, and ends them."""

import itertools
from dataclasses import dataclass

from reslice_operator.api import HEAD_JOB, WORKER_JOB
from reslice_operator.backends.kubernetes import observation
from reslice_operator.backends.kubernetes.views import Node, PodGroup
from reslice_operator.plan.actions import Create, StopHost
from reslice_operator.plan.observed import Exit
from reslice_operator.plan.runtimes import policy_of
from tests.support.simulation.host import Host
from tests.support.simulation.invariants import Invariant, require

GRACE_SECONDS = 30.0
_SCHEDULE_EVERY = 0.25


@dataclass(eq=False)
class Group:
    """A Job."""

    uid: str
    hosts: list
    is_head: bool = False
    placed: bool = False


class Cluster:
    def __init__(self, clock, spec, *, start, changed):
        """`start` is called with each host that runs the user's script, and `changed` after any change."""
        self.spec, self.room, self.jobsets = spec, 99, {}
        self.leaving = []
        """The pods of deleted JobSets, during their grace period."""
        self._clock, self._start, self._changed = clock, start, changed
        self._created, self._ids = set(), itertools.count()
        self._schedule()

    def groups(self):
        return [group for _, groups in self.jobsets.values() for group in groups.values()]

    def hosts(self):
        return [host for group in self.groups() for host in group.hosts]

    def slices(self):
        """The hosts of each slice. On Pathways they are in the order of their Jobs."""
        return [group.hosts for group in self.groups() if not group.is_head]

    def observe(self, heard):
        jobsets = []
        for name, (uid, groups) in self.jobsets.items():
            jobs = {key: PodGroup(key, g.uid, tuple(host.pod for host in g.hosts)) for key, g in groups.items()}
            jobsets.append(PodGroup(name, uid, workers=jobs))
        pods = [host.pod for host in self.hosts() + self.leaving]
        return observation.observe(self.spec, jobsets, pods, heard, self._clock.now)

    def perform(self, action):
        if isinstance(action, Create):
            self._create(action)
        elif isinstance(action, StopHost):
            for host in self.leaving:
                if host.pod.uid == action.uid:
                    self._clock.after(0, self.remove, host)
        else:
            self.delete(action.uid)

    def delete(self, uid):
        """A JobSet, or a Job, which its JobSet then creates again. Pathways' pods get no grace period."""
        before = self.hosts()
        self.jobsets = {name: jobset for name, jobset in self.jobsets.items() if jobset[0] != uid}
        for _, groups in self.jobsets.values():
            groups |= {name: self._group(group.is_head) for name, group in groups.items() if group.uid == uid}
        after = self.hosts()
        deleted = [host for host in before if host not in after]
        if deleted:
            self._clock.note("cluster", f"deletes {' '.join(map(str, deleted))}")
        for host in deleted:
            if policy_of(self.spec).has_controller:
                host.die()
            else:
                self.leaving.append(host)
                self.terminate(host)
        self._changed()

    def terminate(self, host):
        if host.dead or not host.program:
            self.remove(host)
        elif host.pod.deadline is None:
            host.change(deadline=self._clock.now + GRACE_SECONDS)
            host.after(0, host.program.on_sigterm)
            self._clock.after(GRACE_SECONDS, self.remove, host)

    def end(self, host, code, delay=0.1):
        """Kubernetes learns of a death later than the other hosts do."""
        host.die()
        self._clock.after(delay, self._show_exit, host, code)

    def _show_exit(self, host, code):
        host.change(exit=Exit(code), running=False)
        if host.pod.deadline is not None:
            self.remove(host)

    def remove(self, host):
        """The pod is gone. If its Job is not, that creates another."""
        host.die()
        self.leaving = [other for other in self.leaving if other is not host]
        for group in self.groups():
            if host in group.hosts:
                self._clock.note(host, "is gone")
                replacement = self._host(host.pod.index)
                replacement.is_replacement = True
                group.hosts = [replacement if other is host else other for other in group.hosts]
        self._changed()

    def _create(self, order):
        if order.name in self.jobsets:
            return
        require(order.name not in self._created, Invariant.NO_SLICE_DOUBLED, f"the name {order.name} is used twice")
        self._created.add(order.name)
        if policy_of(self.spec).has_controller:
            groups = {f"{order.name}-{HEAD_JOB}-0": self._group(is_head=True)}
            groups |= {f"{order.name}-{WORKER_JOB}-{index}": self._group() for index in range(order.slices)}
        else:
            groups = {f"{order.name}-slice-0": self._group()}
        self.jobsets[order.name] = f"jobset{next(self._ids)}", groups
        self._changed()

    def _group(self, is_head=False):
        hosts = [self._host(index) for index in range(1 if is_head else self.spec.shape.hosts)]
        return Group(f"job{next(self._ids)}", hosts, is_head)

    def _host(self, index):
        return Host(self._clock, f"pod{next(self._ids)}", index, self._changed)

    def _schedule(self):
        """The hosts of a slice start one after another, and too late for a probe to miss the gap before them."""
        now, groups = self._clock.now, self.groups()
        free = self.room - sum(group.placed for group in groups if not group.is_head)
        for group in groups:
            if not group.placed and (group.is_head or free > 0):
                group.placed, free = True, free - (not group.is_head)
            host = next((host for host in group.hosts if host.pod.node is None), None)
            if group.placed and host and now - host.pod.created > _SCHEDULE_EVERY:
                node = Node(f"node-{host}", f"node-{host}")
                host.change(node=node, node_name=node.name, scheduled_at=now)
                host.change(running=True, unschedulable=False, blocked="")
                if group.is_head or not policy_of(self.spec).has_controller:
                    self._start(host)
        self._clock.after(_SCHEDULE_EVERY, self._schedule)

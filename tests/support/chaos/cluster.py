"""Kubernetes and the operator's loop: carries out the planner's actions, starts pods, and passes messages."""

import dataclasses
import itertools
from dataclasses import dataclass

from reslice_operator.api import HEAD_JOB, WORKER_JOB
from reslice_operator.api.status import Status
from reslice_operator.backends.kubernetes.views import Job, JobSet, Node, Termination
from reslice_operator.control.channel.mailbox import Mailbox
from reslice_operator.plan.actions import Create
from reslice_operator.plan.planner import plan
from tests.support.chaos.hosts import Host
from tests.support.chaos.training import Training
from tests.support.model import START, observed

TICK = 0.25


@dataclass
class Group:
    """A Job. A pod that has vanished leaves None in its place."""

    uid: str
    hosts: list
    is_head: bool = False
    placed: bool = False


class Cluster:
    def __init__(self, spec, workload):
        self.spec, self.now, self.room, self.status = spec, START, 99, Status()
        self.jobsets, self.created = {}, set()
        self.training = Training(saves=spec.checkpoint is not None)
        self.workload = workload(self)
        self._ids = itertools.count()
        self.restart_operator()

    def groups(self):
        return [group for _, groups in self.jobsets.values() for group in groups.values()]

    def hosts(self):
        return [host for group in self.groups() for host in group.hosts if host]

    def workers(self):
        """Pathways' slices, by the index of their Job."""
        return dict(enumerate(group.hosts for group in self.groups() if not group.is_head))

    def restart_operator(self):
        self.mailbox = Mailbox("", lambda: None, self.now)

    def observe(self):
        def pod(host):
            return dataclasses.replace(host.pod, heard=self.mailbox.heard.get(host.pod.uid))

        jobsets = {}
        for name, (uid, groups) in self.jobsets.items():
            jobs = {key: Job(key, g.uid, pods=tuple(map(pod, filter(None, g.hosts)))) for key, g in groups.items()}
            jobsets[name] = JobSet(name, uid, jobs=jobs)
        pods = tuple(pod for jobset in jobsets.values() for job in jobset.jobs.values() for pod in job.pods)
        return observed(self.spec, jobsets, pods, self.now, self.mailbox.listening_since)

    def reconcile(self, act=True):
        """Without `act`, the operator dies once the status is stored."""
        made = plan(self.spec, self.observe(), self.status, self.now)
        if made.status is not self.status:
            self.status = Status.from_json(made.status.to_json())  # As etcd would give it back.
        if not act:
            return
        self.mailbox.publish(made.directives, self.spec.timeouts.deadlines)
        for action in made.actions:
            if isinstance(action, Create):
                self._create(action)
            else:
                self.delete(action.uid)

    def delete(self, uid):
        """A JobSet, or a Job, which its JobSet then creates again."""
        before = self.hosts()
        self.jobsets = {name: jobset for name, jobset in self.jobsets.items() if jobset[0] != uid}
        for _, groups in self.jobsets.values():
            groups |= {name: self._group(group.is_head) for name, group in groups.items() if group.uid == uid}
        for host in set(before) - set(self.hosts()):
            host.dead = True

    def _create(self, order):
        if order.name in self.jobsets:
            return
        assert order.name not in self.created, "no name is used twice"
        self.created.add(order.name)
        groups = {f"{order.name}-slice-0": self._group()}
        if self.spec.on_pathways:
            groups = {f"{order.name}-{HEAD_JOB}-0": self._group(is_head=True)}
            groups |= {f"{order.name}-{WORKER_JOB}-{index}": self._group() for index in range(order.slices)}
        self.jobsets[order.name] = f"jobset{next(self._ids)}", groups

    def _group(self, is_head=False):
        speaks, size = is_head or not self.spec.on_pathways, 1 if is_head else self.spec.shape.hosts
        hosts = [Host(f"pod{next(self._ids)}", index, self.now, speaks) for index in range(size)]
        return Group(f"job{next(self._ids)}", hosts, is_head)

    def _run_pods(self):
        """The hosts of a slice start one after another, and too late for a probe to miss the gap before them."""
        free = self.room - sum(group.placed for group in self.groups() if not group.is_head)
        for group in self.groups():
            if not group.placed and (group.is_head or free > 0):
                group.placed, free = True, free - (not group.is_head)
            waiting = [host for host in group.hosts if host and host.pod.node is None]
            if group.placed and waiting and self.now - waiting[0].pod.created > TICK:
                host = waiting[0]
                node = Node(f"node-{host.pod.uid}", f"node-{host.pod.uid}")
                placed = {"node": node, "node_name": node.name, "scheduled_at": self.now}
                host.change(running=True, unschedulable=False, blocked="", **placed)
        for host in self.hosts():
            if host.exit_shows_at is not None and self.now >= host.exit_shows_at and not host.pod.exit:
                host.change(exit=Termination(137), running=False)

    def exchange(self):
        """Each pod sends its whole report, and gets the current directive. It never sees those in between."""
        for host in self.hosts():
            if host.speaks and host.alive and self.now >= host.mute_until:
                self.mailbox.receive(host.pod.uid, host.report, self.now)
                directives = self.mailbox.directives
                if directives and host.pod.uid in directives.admitted and self.now >= host.deaf_until:
                    host.directive = directives.for_host(host.pod.uid) or host.directive

    def tick(self, train=True, seconds=TICK, operator=True):
        self.now += seconds
        self._run_pods()
        self.workload.tick(train)
        if operator:
            self.exchange()
            self.reconcile()

"""Places slices on the allocation's nodes, and observes them through the node managers."""

import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice
from typing import assert_never, final

from reslice_operator.backends.local.command import Command
from reslice_operator.backends.local.directory import JobDirectory
from reslice_operator.backends.local.stored import DirectoryBackend
from reslice_operator.backends.slurm.allocation import Allocation, Layout, Placement
from reslice_operator.backends.slurm.links import Links
from reslice_operator.backends.slurm.messages import Order, WantedHost
from reslice_operator.control.backend import Job
from reslice_operator.plan.actions import Action, Create, Delete, DeleteJob, ReplaceWorker, StopHost
from reslice_operator.plan.observed import Exit, Group, Heard, Host, Node


@final
class SlurmBackend(DirectoryBackend):
    """An action only notes what is wanted. The next observation stores all such notes at once, and gives the orders."""

    poll_seconds = 0.25
    """The directory is on a file server, and the controller shares its processors with a rank."""

    def __init__(self, directory: JobDirectory, allocation: Allocation, links: Links, wake: Callable[[], None]) -> None:
        super().__init__(directory)
        self._allocation, self._links, self._wake = allocation, links, wake
        self._layout = Layout.read(directory)
        self._placements = {each.slice_name: each for each in self._layout.placements}
        self._given_up: set[str] = set()
        """The UIDs of hosts that have outstayed their grace period."""

    async def load(self) -> Job | None:
        """A batch host that thaws after the job was requeued must not touch it."""
        return await super().load() if Allocation.read(self._directory) == self._allocation else None

    async def perform(self, job: Job, action: Action) -> None:
        match action:
            case Create(name, avoid=avoid, exclude=exclude):
                uid = str(uuid.uuid4())
                new = Placement(slice_name=name, uid=uid, created=time.time(), avoid=avoid, exclude=exclude)
                self._placements.setdefault(name, new)
            case Delete(name):
                if (found := self._placements.get(name)) and found.deadline is None:
                    self._placements[name] = replace(found, deadline=time.time() + Command.of(job.spec).grace_seconds)
            case StopHost(uid=uid):
                self._given_up.add(uid)
            case ReplaceWorker() | DeleteJob():
                return  # There is no Pathways here, and the directory is the user's to delete.
            case _:
                assert_never(action)
        self._wake()

    def observe(self, job: Job, heard: Mapping[str, Heard], now: float) -> tuple[Mapping[str, Group], tuple[Host, ...]]:
        self._links.deadlines = job.spec.timeouts.deadlines
        usable = self._usable_nodes(job, now)
        self._place(usable, job.spec.shape.hosts, now)
        groups = {name: self._group(each, heard, now) for name, each in self._placements.items()}
        for name in [name for name, group in groups.items() if group.deleting and group.finished]:
            del self._placements[name], groups[name]

        absent = tuple(node for node in self._allocation.nodes if self._links.is_absent(node, now))
        reports = (self._links[node].report for node in self._allocation.nodes)
        warned = self._layout.warned or any(report and report.warned for report in reports)
        layout = Layout(placements=tuple(self._placements.values()), absent=absent, usable=len(usable), warned=warned)
        if layout != self._layout:
            layout.write(self._directory)
            self._layout = layout
        self._links.give(self._orders(job))
        return groups, tuple(host for group in groups.values() for host in group.hosts)

    def _usable_nodes(self, job: Job, now: float) -> list[str]:
        evicted = {each.place for each in job.status.control.health.verdicts if each.time > self._allocation.began}

        def is_usable(node: str) -> bool:
            report = self._links[node].report
            return not (node in evicted or (report and report.leaving) or self._links.is_unreachable(node, now))

        return list(filter(is_usable, self._allocation.nodes))

    def _place(self, usable: list[str], size: int, now: float) -> None:
        """Slurm lists neighbouring nodes together, so a slice takes the first that are free."""
        wanted = [each for each in self._placements.values() if each.deadline is None]
        taken = {node for each in wanted for node in each.nodes}
        free = [node for node in usable if node not in taken and not ((r := self._links[node].report) and r.is_busy)]
        for each in (each for each in wanted if not each.nodes):
            if each.avoid:
                free.sort(key=frozenset(each.avoid).__contains__)
            chosen = tuple(islice((node for node in free if node not in each.exclude), size))
            if len(chosen) == size:
                self._placements[each.slice_name] = replace(each, nodes=chosen, placed_at=now, avoid=())
                for node in chosen:
                    free.remove(node)

    def _orders(self, job: Job) -> dict[str, Order]:
        idle, removal = Order(beat=job.spec.timeouts.deadlines.beat), job.requests.removal
        known = {each.host_uid(index) for each in self._placements.values() for index in range(len(each.nodes))}
        known -= self._given_up  # Any other host has nothing left to save, as on a node that has thawed.
        reports = {node: self._links[node].report for node in self._allocation.nodes}
        orders = {
            node: replace(idle, at_once=bool(r and r.is_busy and r.host not in known)) for node, r in reports.items()
        }
        for each in (each for each in self._placements.values() if each.deadline is None):
            for index, node in enumerate(each.nodes):
                host = WantedHost(uid=each.host_uid(index), slice_name=each.slice_name, index=index)
                orders[node] = replace(idle, host=host)
            if removal and removal.slice_name == each.slice_name and each.nodes:
                orders[each.nodes[0]] = replace(idle, at_once=not removal.warned)
        return orders

    def _group(self, placement: Placement, heard: Mapping[str, Heard], now: float) -> Group:
        name, deleting = placement.slice_name, placement.deadline is not None
        if not placement.nodes:
            why = "too few of the allocation's nodes are free and healthy"
            waiting = Host(f"{name}-0", placement.host_uid(0), created=placement.created, blocked=why)
            return Group(name, placement.uid, (waiting,), deleting=deleting, finished=deleting)
        hosts = tuple(self._host(placement, index, heard, now) for index in range(len(placement.nodes)))
        finished = not any(host.running and not (host.node and host.node.unreachable) for host in hosts)
        return Group(name, placement.uid, hosts, deleting=deleting, finished=finished)

    def _host(self, placement: Placement, index: int, heard: Mapping[str, Heard], now: float) -> Host:
        node, uid = placement.nodes[index], placement.host_uid(index)
        name, end = f"{placement.slice_name}-{index} on {node}", self._exit(placement, node, uid)
        return Host(
            name,
            uid,
            created=placement.placed_at or 0,
            node=Node(node, node, place=node, unreachable=self._links.is_unreachable(node, now)),
            scheduled_at=placement.placed_at,
            running=end is None,
            exit=end,
            warning=None if placement.deadline is None else f"host {name} is being stopped",
            deadline=placement.deadline,
            heard=heard.get(uid),
        )

    def _exit(self, placement: Placement, node: str, uid: str) -> Exit | None:
        link = self._links[node]
        if link.report and link.report.host == uid and link.report.exit:
            return link.report.exit
        if link.is_closed:
            return Exit(None, "the node has left the allocation, or its manager or its srun was ended")
        is_gone = uid in self._given_up or (link.report is not None and link.report.host != uid)
        return Exit(None, "its slice was deleted") if placement.deadline is not None and is_gone else None

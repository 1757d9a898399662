"""The inputs of one plan, with the look-ups that its stages share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from reslice.protocol import Deadlines, Report
from reslice_operator.api.epoch import Saving
from reslice_operator.api.requests import SlowDrill
from reslice_operator.api.spec import REVISED, Spec
from reslice_operator.api.status import Slice, Status
from reslice_operator.api.terms import Terms
from reslice_operator.plan.observed import Group, Heard, Host, Observed
from reslice_operator.plan.sizes import usable_sizes
from reslice_operator.plan.traits import RuntimeTraits

_FOREVER = 1e9


@dataclass(frozen=True)
class Member:
    """A host that runs the script in the current epoch."""

    rank: int
    host: Host
    slice: Slice


@dataclass(frozen=True)
class PlanInputs:
    spec: Spec
    traits: RuntimeTraits
    observed: Observed
    now: float

    @cached_property
    def deadlines(self) -> Deadlines:
        return self.spec.timeouts.deadlines

    @cached_property
    def heard(self) -> list[Heard]:
        return [host.heard for host in self.observed.hosts if host.heard]

    @cached_property
    def last_heard(self) -> float:
        return max([self.observed.listening_since, *(heard.at for heard in self.heard)])

    @cached_property
    def leaving(self) -> list[Host]:
        """The hosts that are being deleted."""
        return [host for host in self.observed.hosts if host.deadline is not None]

    @cached_property
    def workers(self) -> list[Group]:
        """The slices that a controller owns. Their hosts send no reports."""
        return [worker for group in self.observed.groups.values() for worker in group.workers.values()]

    @property
    def terms(self) -> Terms:
        return self.observed.requests.terms

    @property
    def slow_drill(self) -> SlowDrill | None:
        drill = self.observed.requests.slow_drill
        return drill if drill and self.now < drill.until and not self.traits.wraps_command else None

    def waited_since(self, time: float) -> float:
        """Seconds, counting only those in which a report could have been received."""
        return self.now - max(time, self.observed.listening_since)

    def is_hang_drilled(self, status: Status) -> bool:
        drill = self.observed.requests.hang_drill
        return drill is not None and drill.epoch == status.epoch and not isinstance(status.control.epoch, Saving)

    def drill_delays(self, status: Status) -> dict[str, float]:
        """How long a drill holds up each step, by the host's UID. It takes the last host of its slice."""
        slow, hang = self.slow_drill, self.observed.requests.hang_drill
        delays = {slow.slice_name: slow.delay} if slow else {}
        if hang and self.is_hang_drilled(status):
            delays[hang.slice_name] = _FOREVER
        return {host.uid: delay for name, delay in delays.items() for host in self.reporting_hosts(status, [name])[-1:]}

    @cached_property
    def revision_digest(self) -> str:
        return self.spec.digest(*REVISED)

    def is_edited(self, status: Status) -> bool:
        """The hosts were created from another spec. No new one may be created until they are all gone."""
        return status.control.revision is not None and status.control.revision.digest != self.revision_digest

    def heard_of_revision(self, status: Status) -> list[Heard]:
        first = status.control.revision.epoch if status.control.revision else 0
        return [heard for heard in self.heard if heard.report.epoch >= first]

    def members(self, status: Status) -> list[Member]:
        """In rank order. There are none under a controller, or if a host is missing, which would shift the ranks."""
        records = {} if status.control.controller else {record.name: record for record in status.slices}
        slices = [records[name] for name in status.members if name in records]
        hosts = [(host, record) for record in slices for host in self.hosts(status, record)]
        is_whole = len(hosts) == len(status.members) * self.spec.shape.hosts
        return [Member(rank, *pair) for rank, pair in enumerate(hosts)] if is_whole else []

    def sizes(self, status: Status) -> tuple[int, ...]:
        return usable_sizes(self.spec.slices, status.control)

    def controller(self, status: Status) -> Group | None:
        record = status.control.controller
        return self.observed.groups.get(record.name) if record else None

    def controller_host(self, status: Status) -> Host | None:
        controller = self.controller(status)
        return controller.hosts[0] if controller and controller.hosts else None

    def group(self, status: Status, record: Slice) -> Group | None:
        """The slice as the backend sees it. One with the same name and another UID is a different slice."""
        controller = self.controller(status)
        found = (controller.workers if controller else self.observed.groups).get(record.name)
        return found if found and record.uid in (None, found.uid) else None

    def hosts(self, status: Status, record: Slice) -> tuple[Host, ...]:
        group = self.group(status, record)
        return group.hosts if group else ()

    def is_queued(self, status: Status, record: Slice) -> bool:
        owner = self.controller(status) or self.observed.groups.get(record.name)
        return owner is not None and owner.queued

    def reporting_hosts(self, status: Status, names: Sequence[str]) -> list[Host]:
        """The hosts that report for these slices, in rank order: all their own, or only their controller's."""
        if status.control.controller:
            host = self.controller_host(status)
            return [host] if host and names else []
        records = {record.name: record for record in status.slices}
        return [host for name in names if name in records for host in self.hosts(status, records[name])]

    def why_directory_is_awaited(self, status: Status) -> str | None:
        """The members wait, before they restore, for as long as another job uses their checkpoint directory."""
        leader = next((host.heard for host in self.reporting_hosts(status, status.members[:1])), None)
        if leader is None or (leader.report.phase, leader.report.training.step) != ("user", None):
            return None
        outcomes = [notice for notice in leader.report.notices if notice.reason.startswith("CheckpointDirectory")]
        return outcomes[-1].message if outcomes and outcomes[-1].reason == "CheckpointDirectoryInUse" else None

    def entered(self, status: Status, names: Sequence[str]) -> list[tuple[Host, Report]]:
        """Those of these slices' hosts that have entered the current epoch, with their reports."""
        hosts = self.reporting_hosts(status, names)
        return [(host, host.heard.report) for host in hosts if host.heard and host.heard.report.epoch == status.epoch]

    def current_reports(self, status: Status, names: Sequence[str]) -> list[Report]:
        """These slices' reports, or none until every one of their hosts has entered the current epoch."""
        reports = [report for _, report in self.entered(status, names)]
        expected = 1 if status.control.controller else len(names) * self.spec.shape.hosts
        return reports if len(reports) == expected else []

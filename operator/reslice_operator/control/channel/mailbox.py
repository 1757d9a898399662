"""One job's reports and directives. They live in memory only: hosts repeat everything at each heartbeat."""

import asyncio
import hashlib
from collections.abc import Callable

from reslice.protocol import Answer, Deadlines, Greeting, Report
from reslice_operator.control.channel.pacer import Hold, Pacer, release
from reslice_operator.plan.directives import Directives
from reslice_operator.plan.observed import Heard

_PROGRESS = {"history": {"reached", "checkpoint_step"}}


def _decisive(report: Report) -> tuple[object, ...]:
    """The parts of a report that may change a decision. Mere progress waits for the planner's next tick."""
    training = report.training
    return (
        (report.ready, report.terminating, report.finished, report.address, report.probe.unresponsive),
        (report.epoch, report.phase in ("paused", "returned"), report.save, report.stacks, report.notices),
        (training.resumed, training.fault, training.ahead, training.divides, training.size_limits or None),
        (report.checked,),
        (training.protection, training.save_error, training.timing_changes, training.overdue),
    )


class Mailbox:
    def __init__(self, secret: str, wake: Callable[[], None], now: float) -> None:
        self.heard: dict[str, Heard] = {}
        self.other_versions: dict[str, Greeting] = {}
        self.listening_since = now
        self.directives: Directives | None = None
        self.deadlines = Deadlines()
        self._secret = secret
        self._wake = wake
        self._last_heard = now
        self._revision = ""
        self._polls: dict[Hold, str] = {}

    def receive(self, host: str, report: Report, now: float) -> None:
        earlier = self.heard.get(host)
        # After a gap in all reports, whoever reports first must not make the others look silent. Nor must a host
        # that has only now got through from an earlier operator: others may be queueing behind it.
        if now - self._last_heard > self.deadlines.heartbeat / 2 or (earlier is None and report.epoch):
            self.listening_since = now
        self._last_heard = now
        if earlier and report.sequence < earlier.report.sequence:
            report = earlier.report
        fault_at = now if report.training.fault else None
        if earlier and (earlier.report.epoch, earlier.report.training.fault) == (report.epoch, report.training.fault):
            fault_at = earlier.fault_at
        self.heard[host] = Heard(report, now, fault_at)
        if earlier is None or _decisive(earlier.report) != _decisive(report):
            self._wake()

    def receive_other_version(self, host: str, greeting: Greeting) -> None:
        if self.directives and host in self.directives.admitted and self.other_versions.get(host) != greeting:
            self.other_versions[host] = greeting
            self._wake()

    def publish(self, directives: Directives, deadlines: Deadlines) -> None:
        self.deadlines = deadlines
        if directives == self.directives:
            return
        before, self.directives = self._revision, directives
        known = directives.admitted | directives.dropped
        self.heard = {host: heard for host, heard in self.heard.items() if host in known}
        self.other_versions = {host: greeting for host, greeting in self.other_versions.items() if host in known}
        # Progress is sent with the next heartbeat. It is no reason to answer every poll at once.
        shared = directives.common and directives.common.model_dump_json(exclude=_PROGRESS)
        text = f"{shared}{sorted(directives.ranks.items())}{sorted(directives.holders)}{directives.delays}"
        self._revision = hashlib.sha256(text.encode()).hexdigest()[:16]
        for poll, host in self._polls.items():
            if self._revision != before or host not in directives.admitted:
                release(poll)

    async def wait(self, host: str, seen: str | None, pacer: Pacer) -> None:
        """Until there is a revision other than `seen`, the host is dropped, or one beat has passed."""
        if seen != self._revision:
            return
        poll = asyncio.get_running_loop().create_future()
        self._polls[poll] = host
        timer = pacer.after(self.deadlines.beat, poll)
        try:
            await poll
        finally:
            timer.cancel()
            del self._polls[poll]

    def answer(self, host: str) -> Answer:
        directive = self.directives.for_host(host, self._secret) if self.directives else None
        return Answer(revision=self._revision, directive=directive)

"""Judges one host: it is lost, it is about to be, or it is well."""

from dataclasses import dataclass
from typing import Literal

from reslice_operator.plan.inputs import PlanInputs
from reslice_operator.plan.observed import Exit, Host

RECONNECT_SECONDS = 30.0
"""How long a host may need to find an operator that has restarted."""
_SIGNALLED = (137, 143)
_RECENT_STEP = 30.0
"""Shorter than the silence after which a backend calls a node unreachable, so that the step came after it began."""


@dataclass(frozen=True)
class Health:
    """Of a host, or of a group of hosts."""

    verdict: Literal["starting", "ready", "warned", "lost"]
    reason: str = ""
    crash: bool = False
    """The user's code is at fault, so this counts toward `maxRestarts`."""
    fingerprint: str | None = None


def trouble_of(inputs: PlanInputs, host: Host) -> Health | None:
    if host.exit:
        return _exited(host, host.exit)
    if reason := _node_failure(inputs, host) or (host.heard and silence(inputs, host)):
        return Health("lost", reason)
    if reason := warning_of(host):
        return Health("warned", reason)
    return None


def warning_of(host: Host) -> str | None:
    terminating = host.heard is not None and host.heard.report.terminating
    return host.warning or (f"{host} got SIGTERM{_probe_hint(host)}" if terminating else None)


def is_killed(host: Host) -> bool:
    """It has had SIGTERM or SIGKILL, and the backend knows of no reason."""
    if host.warning or (host.node and (host.node.unreachable or host.node.failure)):
        return False
    return warning_of(host) is not None or bool(host.exit and not host.exit.exceeded and host.exit.code in _SIGNALLED)


def _probe_hint(host: Host) -> str:
    if host.warning or not host.fatal_probes:
        return ""
    return f", perhaps for failing its {' or '.join(host.fatal_probes)}"


def _exited(host: Host, end: Exit) -> Health:
    if end.exceeded == "memory":
        return Health("lost", f"{host} ran out of memory", crash=True)
    if end.exceeded == "node":
        return Health("lost", f"{host} was evicted: {end.message}", crash=True)
    if end.code is None:
        return Health("lost", f"{host} was killed ({end.message})")
    if end.code in _SIGNALLED or warning_of(host):
        return Health("lost", f"{host} was killed (exit code {end.code}){_probe_hint(host)}")
    if end.code == 0:
        how = "before its script had finished" if host.heard else "without running a @reslice.elastic function"
        return Health("lost", f"{host} exited with code 0 {how}", crash=True)
    return Health("lost", f"{host} exited with code {end.code}\n{end.message}".strip(), crash=True)


def _node_failure(inputs: PlanInputs, host: Host) -> str | None:
    node = host.node
    if node is None:
        return None  # A deleted node changes the slice's fingerprint.
    if node.unreachable and not _is_seen_alive(inputs, host):
        return f"node {node.name} is unreachable or not ready, and {host} is silent"
    return node.failure


def _heartbeat_limit(inputs: PlanInputs, host: Host) -> float:
    """A host that is heard through a peer needs time to find another, if that one fails."""
    links = host.heard.report.links if host.heard else None
    return inputs.deadlines.heartbeat * (2 if links and links.detoured else 1)


def _is_seen_alive(inputs: PlanInputs, host: Host) -> bool:
    """Whether the job's own reports show that the host works, whatever the backend can see of its node."""
    limit = _heartbeat_limit(inputs, host)
    if host.heard or not inputs.workers:
        return inputs.waited_since(host.heard.at if host.heard else 0) < limit
    # A worker sends no heartbeat, but its controller probes it and takes steps with it.
    spec = inputs.spec
    running = sum(sum(each.running for each in worker.hosts) == spec.shape.hosts for worker in inputs.workers)
    return host.running and any(
        inputs.now - heard.at < limit
        and heard.report.stalled < _RECENT_STEP
        and len(heard.report.probe.unresponsive) <= max(0, spec.slices.total - running)
        for heard in inputs.heard
    )


def silence(inputs: PlanInputs, host: Host) -> str | None:
    """Silence is measured against the job's other hosts, so that an operator that hears nobody drops nobody."""
    heard_at, listening = host.heard.at if host.heard else 0, inputs.observed.listening_since
    limit = _heartbeat_limit(inputs, host)
    if heard_at < listening:  # It may still be trying to reach the previous operator.
        limit = max(limit, RECONNECT_SECONDS)
    if inputs.last_heard - max(heard_at, listening) > limit:
        return f"{host} sent no heartbeat for {limit:g} s"
    # When all hosts are silent, they may still be training. Give up late, and only if there is a checkpoint.
    if (
        inputs.spec.checkpoint or inputs.traits.wraps_command
    ) and inputs.now - inputs.last_heard > inputs.deadlines.start:
        return f"no {host.kind} of the job sent a heartbeat for {inputs.deadlines.start:g} s"
    return None

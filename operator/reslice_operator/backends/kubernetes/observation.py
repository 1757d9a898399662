"""Completes the views of a job's JobSets, Jobs, pods and nodes, which makes them the planner's groups and hosts."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from reslice_operator.api import HEAD_JOB
from reslice_operator.api.spec import Spec
from reslice_operator.backends.kubernetes import signals
from reslice_operator.backends.kubernetes.views import Node, Pod, PodGroup
from reslice_operator.plan.observed import Group, Heard, Host, Obstacle
from reslice_operator.plan.runtimes import policy_of

_PODS_DUE_SECONDS = 60.0


def observe(
    spec: Spec, jobsets: Iterable[PodGroup], pods: Iterable[Pod], heard: Mapping[str, Heard], now: float
) -> tuple[dict[str, Group], tuple[Host, ...]]:
    """A JobSet is one slice, or on Pathways the controller with a Job for each of its slices."""
    by_pool, has_controller = spec.shape.exclusive_topology is not None, policy_of(spec).has_controller
    hosts = {pod.uid: _host(pod, heard.get(pod.uid), by_pool, now) for pod in pods}

    def of_job(job: PodGroup) -> PodGroup:
        oldest = tuple(hosts[pod.uid] for pod in _oldest_of_each_index(job.hosts))
        return replace(job, hosts=oldest, obstacle=None if oldest else _no_pods("job", job, now))

    def of_jobset(jobset: PodGroup) -> PodGroup:
        jobs = {name: of_job(job) for name, job in jobset.workers.items()}
        own = jobs.pop(f"{jobset.name}-{HEAD_JOB}-0" if has_controller else next(iter(jobs), ""), None)
        own = own or PodGroup("", "", obstacle=_no_pods("jobset", jobset, now))
        obstacle = jobset.obstacle if jobset.queued else own.obstacle
        return replace(jobset, hosts=own.hosts, failure=own.failure, obstacle=obstacle, workers=jobs)

    return {jobset.name: of_jobset(jobset) for jobset in jobsets}, tuple(hosts.values())


def _oldest_of_each_index(pods: Iterable[Pod]) -> list[Pod]:
    """The Job controller replaces a failed pod, but such a replacement never joins a running slice."""
    oldest = {pod.index: pod for pod in sorted(pods, key=lambda pod: (pod.created, pod.deadline is None))[::-1]}
    return [oldest[index] for index in sorted(oldest)]


def _no_pods(kind: str, owner: PodGroup, now: float) -> Obstacle | None:
    """JobSet accepts a template from which no pod can be made. Only the Events of its own objects say why."""
    if now - owner.created < _PODS_DUE_SECONDS:
        return None
    return Obstacle("NoPods", f"no pod has been created; see kubectl describe {kind} {owner.name}")


def _host(pod: Pod, heard: Heard | None, by_pool: bool, now: float) -> Pod:
    warning = signals.warning_of(pod, now)
    sidecar_failure = None if warning else pod.sidecar_failure
    return replace(pod, node=_node(pod, by_pool), warning=warning, sidecar_failure=sidecar_failure, heard=heard)


def _node(pod: Pod, by_pool: bool) -> Node | None:
    if (node := pod.node) is None:
        return None
    return replace(node, place=node.pool if by_pool else node.name, unreachable=signals.is_out_of_touch(node, pod))

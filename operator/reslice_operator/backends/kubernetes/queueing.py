"""Finds the JobSets that Kueue will never admit unless somebody acts. Only their Workloads show it.

These are polled, since Kueue may be installed at any time or never, and only a suspended JobSet's are of interest.
"""

from collections import defaultdict

from reslice_operator.api.model import Json
from reslice_operator.backends.kubernetes.cache import Cache
from reslice_operator.backends.kubernetes.client import JOBSETS, Kube
from reslice_operator.backends.kubernetes.views import conditions_of
from reslice_operator.plan.observed import Obstacle

_OWNER_LABEL = "kueue.x-k8s.io/job-uid"
_PER_REQUEST = 100


async def find_stuck(kube: Kube, cache: Cache) -> dict[str, Obstacle]:
    """By the JobSet's UID."""
    suspended = defaultdict(list)
    for uid, entry in cache.entries[JOBSETS].items():
        if entry.view.queued:
            suspended[entry.namespace].append(uid)
    stuck = {}
    if suspended and (workloads := await kube.find("kueue.x-k8s.io", "workloads")):
        for namespace, uids in suspended.items():
            for start in range(0, len(uids), _PER_REQUEST):
                query = {"labelSelector": f"{_OWNER_LABEL} in ({','.join(uids[start : start + _PER_REQUEST])})"}
                for workload in (await kube.request("GET", workloads.path(namespace), query=query))["items"]:
                    if obstacle := _obstacle(workload):
                        stuck[workload["metadata"]["labels"][_OWNER_LABEL]] = obstacle
    return stuck


def _obstacle(workload: Json) -> Obstacle | None:
    name, namespace = workload["metadata"]["name"], workload["metadata"]["namespace"]
    conditions = conditions_of(workload)
    evicted, quota = conditions.get("Evicted", {}), conditions.get("QuotaReserved", {})
    if not workload.get("spec", {}).get("active", True):
        why = f" ({evicted['message'][:300]})" if evicted.get("status") == "True" else ""
        remedy = f"""kubectl patch -n {namespace} workload {name} --type=merge -p '{{"spec": {{"active": true}}}}'"""
        return Obstacle("WorkloadDeactivated", f"Kueue has deactivated a Workload{why}. To queue it again: {remedy}")
    if quota.get("reason") == "Inadmissible":
        return Obstacle("WorkloadInadmissible", f"Kueue cannot admit the Workload {name}: {quota['message'][:300]}")
    return None

"""Creates and suspends each JobSet's Jobs, and marks the JobSet as completed or failed."""

import asyncio
import logging
import time

from reslice_operator.api.model import Json, format_time
from reslice_operator.backends.kubernetes.client import JOBS, JOBSETS, ApiError, Kube
from reslice_operator.backends.kubernetes.views import holds
from reslice_sandbox.config import Config
from reslice_sandbox.jobset.jobs import PREFIX, child_job, job_name
from reslice_sandbox.watching import Mirror

_log = logging.getLogger(__name__)


def _is_up(job: Json | None) -> bool:
    status = job["status"] if job else {}
    return job is not None and status.get("ready", 0) + status.get("succeeded", 0) >= job["spec"]["parallelism"]


class JobSetController:
    def __init__(self, config: Config, kube: Kube) -> None:
        self._kube = kube
        self._dirty: set[str] = set()
        self._woken = asyncio.Event()
        self._jobsets = Mirror(config, JOBSETS, lambda body: self._enqueue(body["metadata"]["uid"]))
        self._jobs = Mirror(
            config,
            JOBS,
            lambda body: self._enqueue(body["metadata"]["labels"][f"{PREFIX}jobset-uid"]),
            labelSelector=f"{PREFIX}jobset-uid",
        )

    def _enqueue(self, uid: str) -> None:
        self._dirty.add(uid)
        self._woken.set()

    async def run(self) -> None:
        await asyncio.gather(self._jobsets.run(), self._jobs.run(), self._work())

    async def _work(self) -> None:
        while await self._woken.wait():
            self._woken.clear()
            while self._dirty:
                uid = self._dirty.pop()
                jobset = self._jobsets.objects.get(uid)
                try:
                    if jobset and "deletionTimestamp" not in jobset["metadata"]:
                        await self._reconcile(jobset)
                except ApiError as error:
                    _log.info("will try again: %s", error)
                    asyncio.get_running_loop().call_later(0.5, self._enqueue, uid)

    async def _reconcile(self, jobset: Json) -> None:
        metadata, spec = jobset["metadata"], jobset["spec"]
        jobs = {
            job["metadata"]["name"]: job
            for job in self._jobs.objects.values()
            if job["metadata"]["labels"][f"{PREFIX}jobset-uid"] == metadata["uid"]
        }
        if holds(jobset, "Completed", "Failed"):
            for name, job in jobs.items():
                if not holds(job, "Complete", "Failed"):
                    await self._kube.delete(JOBS.path(metadata["namespace"], name), job["metadata"]["uid"])
            return
        targets = spec.get("successPolicy", {}).get("targetReplicatedJobs")
        deciding = [
            jobs.get(job_name(jobset, replicated, index), {})
            for replicated in spec["replicatedJobs"]
            if not targets or replicated["name"] in targets
            for index in range(replicated.get("replicas", 1))
        ]
        if any(holds(job, "Failed") for job in jobs.values()):
            await self._finish(jobset, "Failed", "ReachedMaxRestarts")
        elif all(holds(job, "Complete") for job in deciding):
            await self._finish(jobset, "Completed", "AllJobsCompleted")
        else:
            await self._run_jobs(jobset, jobs)

    async def _run_jobs(self, jobset: Json, jobs: dict[str, Json]) -> None:
        namespace, spec = jobset["metadata"]["namespace"], jobset["spec"]
        suspend = bool(spec.get("suspend"))
        in_order = spec.get("startupPolicy", {}).get("startupPolicyOrder") == "InOrder" and not suspend
        for replicated in spec["replicatedJobs"]:
            names = [job_name(jobset, replicated, index) for index in range(replicated.get("replicas", 1))]
            for index, name in enumerate(names):
                if name not in jobs:
                    await self._kube.request("POST", JOBS.path(namespace), child_job(jobset, replicated, index))
                elif jobs[name]["spec"]["suspend"] != suspend:
                    await self._kube.request("PATCH", JOBS.path(namespace, name), {"spec": {"suspend": suspend}})
            if in_order and not all(_is_up(jobs.get(name)) for name in names):
                return

    async def _finish(self, jobset: Json, state: str, reason: str) -> None:
        condition = {"type": state, "status": "True", "reason": reason, "message": ""}
        status = {
            "terminalState": state,
            "conditions": [condition | {"lastTransitionTime": format_time(int(time.time()))}],
        }
        path = JOBSETS.path(jobset["metadata"]["namespace"], jobset["metadata"]["name"])
        await self._kube.request("PUT", f"{path}/status", jobset | {"status": status})

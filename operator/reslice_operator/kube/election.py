"""Picks the one replica that plans. kopf's own peering pauses all replicas of equal priority.

Safety does not rest on this: every epoch is written with a precondition, so two leaders cannot fork a job.
That is why a leader that cannot reach the API server simply stays on.
"""

import time
from contextlib import suppress
from datetime import UTC, datetime

from reslice_operator.api.model import Json
from reslice_operator.kube.client import LEASES, ApiError, Kube


class Election:
    def __init__(self, kube: Kube, namespace: str, name: str, identity: str, seconds: float) -> None:
        self.leading = False
        self._kube, self._namespace, self._name = kube, namespace, name
        self._identity, self._seconds = identity, seconds
        self._seen: tuple[str, float] = ("", 0.0)

    async def campaign(self) -> None:
        """Renew the Lease, or take it if it has not changed for its duration on our own clock."""
        with suppress(ApiError):
            lease = await self._kube.get(LEASES.path(self._namespace, self._name))
            if lease is None:
                body = {"metadata": {"name": self._name}, "spec": self._claim(self._identity)}
                await self._kube.request("POST", LEASES.path(self._namespace), body)
                self.leading = True
                return
            if lease["metadata"]["resourceVersion"] != self._seen[0]:
                self._seen = lease["metadata"]["resourceVersion"], time.monotonic()
            holder = lease["spec"].get("holderIdentity")
            self.leading = holder == self._identity
            if self.leading or not holder or time.monotonic() - self._seen[1] > self._seconds:
                await self._write(lease, self._identity)
                self.leading = True

    async def resign(self) -> None:
        self.leading = False
        with suppress(ApiError):
            lease = await self._kube.get(LEASES.path(self._namespace, self._name))
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                await self._write(lease, "")

    async def _write(self, lease: Json, holder: str) -> None:
        path = LEASES.path(self._namespace, self._name)
        await self._kube.request("PUT", path, lease | {"spec": self._claim(holder)})

    def _claim(self, holder: str) -> Json:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        return {"holderIdentity": holder, "leaseDurationSeconds": int(self._seconds), "renewTime": now}

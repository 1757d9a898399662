"""Picks the one replica that plans. kopf's own peering pauses all replicas of equal priority.

Two leaders cannot fork a job, since every epoch is written with a precondition. But each would hear only some of
its pods, and in time take the others for silent. So there is always a Lease, even for one replica, which a rollout
or `kubectl scale` may turn into two. The leader renews it only when a standby asks, so a lone replica writes nothing.
"""

import asyncio
import time

from reslice_operator.api.model import Json, format_micro_time
from reslice_operator.backends.kubernetes.client import LEASES, ApiError, Kube

_CHALLENGER = "reslice.dev/challenger"


class Election:
    def __init__(self, kube: Kube, namespace: str, name: str, identity: str, seconds: float) -> None:
        self.leading = False
        self._kube, self._namespace, self._name = kube, namespace, name
        self._identity, self._seconds = identity, seconds
        self._version, self._changed_at = "", 0.0
        self._contact_at, self._challenged_at = 0.0, float("-inf")

    async def campaign(self) -> None:
        """A leader that has lost the API server stays on, unless it knows of a standby that may have taken over."""
        try:
            async with asyncio.timeout(max(2.0, self._seconds / 2)):
                await self._campaign()
            self._contact_at = time.monotonic()
        except (ApiError, TimeoutError):
            has_standby = self._contact_at - self._challenged_at < self._seconds
            if has_standby and time.monotonic() - self._contact_at > self._seconds / 2:
                self.leading = False

    async def _campaign(self) -> None:
        lease = await self._kube.get(LEASES.path(self._namespace, self._name))
        if lease is None:
            body = {"metadata": {"name": self._name}, "spec": self._claim(self._identity)}
            await self._kube.request("POST", LEASES.path(self._namespace), body)
            self.leading = True
            return
        now, metadata, holder = time.monotonic(), lease["metadata"], lease["spec"].get("holderIdentity")
        if metadata["resourceVersion"] != self._version:
            self._version, self._changed_at = metadata["resourceVersion"], now
        challenged, quiet = _CHALLENGER in metadata.get("annotations", {}), now - self._changed_at
        self.leading = holder == self._identity
        if challenged:
            self._challenged_at = now
        if not holder or (challenged and (self.leading or quiet > self._seconds * 2 / 3)):
            await self._write(lease, self._claim(self._identity))
            self.leading = True
        elif not self.leading and not challenged and quiet > self._seconds / 3:
            await self._write(lease, lease["spec"], {_CHALLENGER: self._identity})

    async def resign(self) -> None:
        self.leading = False
        try:
            lease = await self._kube.get(LEASES.path(self._namespace, self._name))
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                await self._write(lease, self._claim(""))
        except ApiError:
            return  # The next leader's challenge will go unanswered.

    async def _write(self, lease: Json, spec: Json, annotations: Json | None = None) -> None:
        body = lease | {"metadata": lease["metadata"] | {"annotations": annotations or {}}, "spec": spec}
        await self._kube.request("PUT", LEASES.path(self._namespace, self._name), body)

    def _claim(self, holder: str) -> Json:
        renewed = format_micro_time(time.time())
        return {"holderIdentity": holder, "leaseDurationSeconds": int(self._seconds), "renewTime": renewed}

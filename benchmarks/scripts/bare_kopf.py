"""The least that an operator can do: see a pod fail, write one object, and say when that was done."""

import sys
import time
from typing import Any

import kopf
import uvloop

from reslice_operator.backends.kubernetes.client import Kube


async def run() -> None:
    kube, seen = await Kube.connect(sys.argv[1]), set()

    @kopf.on.login()
    async def login(**_: Any) -> kopf.ConnectionInfo:
        return kopf.ConnectionInfo(
            server=kube.configuration.host,
            ca_path=kube.configuration.ssl_ca_cert,
            token=await kube.bearer_token(),
        )

    @kopf.on.event("pods")
    async def react(name: str, status: Any, **_: Any) -> None:
        if status.get("phase") == "Failed" and name not in seen:
            seen.add(name)
            await kube.request("PATCH", "/api/v1/namespaces/default/configmaps/bare", {"data": {"pod": name}})
            print(name, time.time(), flush=True)

    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    await kopf.operator(settings=settings, standalone=True, clusterwide=True)


uvloop.run(run())

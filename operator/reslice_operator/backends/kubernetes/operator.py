"""Wires kopf to the cache. Only `on.event` is used: kopf's other handlers write to what they watch."""

import asyncio
import logging
import resource as limits
from contextlib import AsyncExitStack, suppress
from typing import Any, cast

import kopf

from reslice_operator.backends.kubernetes.cache import WATCHED, Cache
from reslice_operator.backends.kubernetes.client import JOBSETS, ApiError, Kube, Resource
from reslice_operator.backends.kubernetes.garbage import collect_garbage
from reslice_operator.backends.kubernetes.manager import Manager
from reslice_operator.backends.kubernetes.servers import listening
from reslice_operator.backends.kubernetes.settings import Settings

_log = logging.getLogger(__name__)


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # Spares the rights to watch CRDs and namespaces.
    settings.watching.chunk_size = 250
    settings.queueing.idle_timeout = 0.5
    settings.networking.error_backoffs = (0.5, 1, 1, 1, 1, 2, 2, 2, 5, 5)
    for resource, label in WATCHED.items():
        if label:
            settings.watching.label_selectors[resource.group, resource.version, resource.plural] = label
    return settings


def _watch(registry: kopf.OperatorRegistry, resource: Resource, cache: Cache) -> None:
    @kopf.on.event(resource.group, resource.version, resource.plural, id=resource.plural, registry=registry)
    async def fill(event: Any, **_: Any) -> None:
        if event["type"] == "DELETED":
            cache.drop(resource, event["object"]["metadata"]["uid"])
        elif event["type"] != "BOOKMARK":
            cache.put(resource, event["object"])


async def _await_jobset(kube: Kube) -> None:
    while True:
        try:
            if await kube.get(f"/apis/{JOBSETS.group}/{JOBSETS.version}"):
                return
            _log.error("JobSet is not installed; see https://jobset.sigs.k8s.io/docs/installation/")
        except ApiError as error:
            _log.warning("%s", error)
        await asyncio.sleep(2)


async def run(settings: Settings) -> None:
    _, most_files = limits.getrlimit(limits.RLIMIT_NOFILE)
    with suppress(ValueError):
        limits.setrlimit(limits.RLIMIT_NOFILE, (most_files, most_files))  # Every pod holds a connection.
    kube = await Kube.connect()
    manager, registry, stop = Manager(kube, settings), kopf.OperatorRegistry(), asyncio.Event()
    for resource in WATCHED:
        _watch(registry, resource, manager.cache)

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        configuration = kube.configuration
        return kopf.ConnectionInfo(
            server=configuration.host,
            ca_path=configuration.ssl_ca_cert,
            token=await kube.bearer_token(),
            certificate_path=configuration.cert_file,
            private_key_path=configuration.key_file,
        )

    async with AsyncExitStack() as stack:
        stack.callback(asyncio.create_task(collect_garbage()).cancel)
        stack.push_async_callback(kube.close)
        await stack.enter_async_context(listening(kube, manager, settings))
        await _await_jobset(kube)
        managing = asyncio.create_task(manager.run())
        managing.add_done_callback(lambda _: stop.set())

        @kopf.on.cleanup(registry=registry)
        async def clean_up(**_: Any) -> None:
            managing.cancel()
            manager.stop()
            await asyncio.wait([managing])
            await stack.aclose()

        await kopf.operator(
            registry=registry,
            settings=_kopf_settings(),
            standalone=True,
            identity=cast(Any, settings.pod_name),  # Its own needs a user name, and the image has none.
            clusterwide=settings.watch_namespace is None,
            namespaces=[settings.watch_namespace] if settings.watch_namespace else [],
            stop_flag=stop,
        )
        if not managing.cancelled():
            managing.result()

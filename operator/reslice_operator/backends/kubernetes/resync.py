"""Checks the cache against a fresh listing.

kopf does not say when its first listing is complete, does not report what was deleted while a watch was
down, and cannot know that a watch has frozen. Listing metadata alone is cheap, and solves all three.
"""

import asyncio

from reslice_operator.api.model import Json
from reslice_operator.backends.kubernetes.cache import WATCHED, Cache
from reslice_operator.backends.kubernetes.client import Kube, Resource

_WATCH_LAG_SECONDS = 0.5


async def resync(kube: Kube, cache: Cache, namespace: str | None) -> None:
    for resource in WATCHED:  # One small page at a time, so that an epoch never queues behind much of it.
        await _resync(kube, cache, resource, namespace)


async def _resync(kube: Kube, cache: Cache, resource: Resource, namespace: str | None) -> None:
    entries = cache.entries[resource]
    listed: dict[str, tuple[int, str]] = {}
    as_of = 0
    async for page in kube.metadata_pages(resource.path(namespace), WATCHED[resource]):
        as_of = int(page["metadata"]["resourceVersion"])
        for item in page["items"] or ():
            metadata: Json = item["metadata"]
            path = resource.path(metadata.get("namespace"), metadata["name"])
            listed[metadata["uid"]] = int(metadata["resourceVersion"]), path
    for uid in [uid for uid, entry in entries.items() if uid not in listed and entry.version <= as_of]:
        cache.drop(resource, uid)

    def behind() -> list[str]:
        return [uid for uid, (version, _) in listed.items() if uid not in entries or entries[uid].version < version]

    # Let the watch deliver for as long as it is making progress, then fetch what it did not.
    missing, before = behind(), None
    while missing and len(missing) != before:
        before = len(missing)
        await asyncio.sleep(_WATCH_LAG_SECONDS)
        missing = behind()
    for uid in missing:
        if uid not in entries or entries[uid].version < listed[uid][0]:
            body = await kube.get(listed[uid][1])
            if body is None or body["metadata"]["uid"] != uid:
                cache.drop(resource, uid)
            if body is not None:
                cache.put(resource, body)

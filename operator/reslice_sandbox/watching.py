"""A plain list-and-watch for the stand-ins."""

import asyncio
import json
import logging
import ssl
from collections.abc import Callable

import aiohttp

from reslice_operator.api.model import Json
from reslice_operator.backends.kubernetes.client import Resource
from reslice_sandbox.config import Config

_log = logging.getLogger(__name__)


class Mirror:
    """Every object of a resource, by UID. `changed` is called after each change, deletions included."""

    def __init__(self, config: Config, resource: Resource, changed: Callable[[Json], None], **query: str) -> None:
        self.objects: dict[str, Json] = {}
        self._config, self._resource, self._changed, self._query = config, resource, changed, query

    async def run(self) -> None:
        config = self._config
        async with aiohttp.ClientSession(
            config.server,
            headers={"Authorization": f"Bearer {config.token}"},
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=config.pki("ca.crt"))),
            timeout=aiohttp.ClientTimeout(total=None),
            raise_for_status=True,
            read_bufsize=2**22,
        ) as session:
            while True:
                try:
                    await self._follow(session)
                except aiohttp.ClientError as error:
                    _log.debug("watching %s: %s", self._resource.plural, error)
                await asyncio.sleep(0.2)

    async def _follow(self, session: aiohttp.ClientSession) -> None:
        path = self._resource.path()
        async with session.get(path, params=self._query) as response:
            listing = await response.json()
        before, self.objects = self.objects, {item["metadata"]["uid"]: item for item in listing["items"]}
        for body in (before | self.objects).values():
            self._changed(body)
        since = {"watch": "true", "resourceVersion": listing["metadata"]["resourceVersion"]}
        async with session.get(path, params=self._query | since) as response:
            async for line in response.content:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    return
                body = event["object"]
                self.objects[body["metadata"]["uid"]] = body
                if event["type"] == "DELETED":
                    del self.objects[body["metadata"]["uid"]]
                self._changed(body)

"""The workload's end of the channel. It never blocks training, and outlasts any absence of the operator."""

import http.client
import os
import random
import signal
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import ValidationError

from reslice._control.progress import Progress
from reslice._log import log
from reslice._settings import Settings
from reslice.protocol import FINISHED_NOTE, SYNC_PATH, Answer, Deadlines, Directive, Poll

CONNECT_SECONDS = 2.0
OPERATOR_PATIENCE = 2.0
"""After SIGTERM or a loss, how long the operator gets to answer before the pod acts by itself."""
TERMINATED = 128 + signal.SIGTERM
"""The exit code of a pod that leaves because it was told to, which the operator does not count as a crash."""

_LONGEST_PAUSE = 1.0
_COMPLAIN_AFTER = 30.0


class _Refused(Exception):
    pass


def _leave_finished_note() -> None:
    """The kubelet makes this file, and copies it into the pod's status when the container ends."""
    path = Path(os.environ.get("RESLICE_TERMINATION_LOG", "/dev/termination-log"))
    with suppress(OSError), path.open("r+") as file:
        file.write(FINISHED_NOTE)
        file.truncate()


class Channel:
    """One connection waits for the next directive. A second carries news that cannot wait for it."""

    def __init__(self, settings: Settings, changed: Callable[[], None]) -> None:
        self.directive: Directive | None = None
        self.dismissed = False
        """The job is gone, or has dropped this pod for good."""
        self._news = threading.Event()
        self.progress = Progress(settings.job_uid, self._on_news)
        self._settings, self._changed = settings, changed
        self._tls = ssl.create_default_context(cadata=settings.operator_ca)
        self._delivered = self._polls = 0
        self._delivery = threading.Condition()

    @property
    def deadlines(self) -> Deadlines:
        return self.directive.deadlines if self.directive else Deadlines()

    def _on_news(self) -> None:
        if self.progress.current.finished:
            _leave_finished_note()
        self._news.set()

    def start(self) -> None:
        for target in (self._poll, self._push):
            threading.Thread(target=target, name="reslice-channel", daemon=True).start()

    def flush(self, timeout: float) -> None:
        """Waits until the operator has the report as it is now."""
        sequence = self.progress.current.sequence
        self._news.set()
        with self._delivery:
            self._delivery.wait_for(lambda: self._delivered > sequence or self.dismissed, timeout)

    def _poll(self) -> None:
        connection, seen = self._connection(), None
        while answer := self._exchange(connection, seen):
            seen, directive, self._polls = answer.revision, answer.directive, self._polls + 1
            if directive and not (self.directive and directive.epoch < self.directive.epoch):
                self.directive = directive
                self._changed()

    def _push(self) -> None:
        """A new operator that has had news expects heartbeats, while the poll may still hang on the old one."""
        connection = self._connection()
        while not self.dismissed:
            polls = self._polls
            if not self._news.wait(self.deadlines.beat) and self._polls > polls:
                connection.close()  # Each open connection costs the operator 50 KB.
                self._news.wait()
            self._news.clear()
            self._exchange(connection, None)

    def _connection(self) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection(urlsplit(self._settings.operator_url).netloc, context=self._tls)

    def _dial(self, host: str, port: int) -> ssl.SSLSocket:
        """Quick to give up on a dead address. Giving up on a busy operator would waste its work on the handshake."""
        with socket.create_connection((host, port), CONNECT_SECONDS) as plain:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            plain.settimeout(self.deadlines.answer)
            return self._tls.wrap_socket(plain, server_hostname=host)

    def _exchange(self, connection: http.client.HTTPSConnection, seen: str | None) -> Answer | None:
        """Tries until there is an answer, or this pod is dismissed."""
        pause, complained_at = 0.01, time.monotonic()
        while not self.dismissed:
            try:
                return self._request(connection, seen)
            except (OSError, http.client.HTTPException, ValidationError, _Refused) as error:
                connection.close()
                if time.monotonic() - complained_at > _COMPLAIN_AFTER:
                    complained_at = time.monotonic()
                    log.warning(
                        "cannot reach the operator at %s, still trying: %s",
                        self._settings.operator_url,
                        error,
                    )
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE, self.deadlines.beat)
        return None

    def _request(self, connection: http.client.HTTPSConnection, seen: str | None) -> Answer | None:
        report = self.progress.report()
        if connection.sock is None:
            connection.sock = self._dial(connection.host, connection.port)
        connection.sock.settimeout(self.deadlines.answer)
        token = self._settings.token_path.read_text().strip()  # The kubelet rotates it.
        body = Poll(report=report, seen=seen).model_dump_json(exclude_none=True).encode()
        connection.request("POST", SYNC_PATH, body, {"Authorization": f"Bearer {token}"})
        response = connection.getresponse()
        text = response.read()
        if response.status not in (200, 410):
            raise _Refused(f"{response.status} {text.decode(errors='replace')}")
        with self._delivery:
            self._delivered = max(self._delivered, report.sequence)
            self.dismissed |= response.status == 410
            self._delivery.notify_all()
        if self.dismissed:
            self._changed()
            return None
        return Answer.model_validate_json(text)

"""Keeps the checkpoint directory for the job that is training, and makes any other job wait.

    .reslice/<term>/lease              who the owner is; its leader writes this again every few seconds
    .reslice/<term>/ended or stopped   the owner has released the directory

The lease only decides when a newcomer takes a higher term. The terms alone keep two writers apart, so a lease that is
misjudged may stop a job, but never spoils a checkpoint.
"""

import os
import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from reslice._host.settings import Settings
from reslice._trainer.checkpoints import files
from reslice._trainer.checkpoints.store import Store
from reslice._trainer.checkpoints.terms import TakenOver, Term
from reslice._trainer.state.encoding import digest_of_json
from reslice._trainer.state.flat import StoredModel

_RENEW_SECONDS = 10.0
_LAPSE_SECONDS = 60.0
_LAPSE_WITH_EPOCHS_SECONDS = 300.0
"""Nothing renews the lease from the end of one epoch until `run.restore` in the next."""
_NEW_LEADER_SECONDS = 30.0
"""How long a job on this machine gets to replace a leader that has died."""
_CLOCK_SKEW_SECONDS = 600.0
_stops: dict[str, threading.Event] = {}
"""For each job that has had a lease in this process, what ends the renewals."""


class _Owner(StoredModel):
    """The defaults stand for a lease that was read while it was being written."""

    name: str = ""
    operator: str = ""
    """A digest of its certificate authority. Under one operator, no two jobs have the same name."""
    host: str = ""
    machine: str = ""
    """The same for processes that know each other by the same IDs."""
    process: int = 0
    has_epochs: bool = False
    renewed: float = float("inf")


class Lease:
    def __init__(self, store: Store, settings: Settings, name: str) -> None:
        self._store, self.has_epochs = store, settings.job_created is not None
        self._own = _Owner(
            name=name,
            operator=digest_of_json(settings.operator_ca),
            host=socket.gethostname(),
            machine=_machine(),
            process=os.getppid() if settings.runtime == "MultiController" else os.getpid(),  # The agent lives on.
            has_epochs=self.has_epochs,
        )
        self._stop, self._renewer = threading.Event(), threading.Thread(target=self._renew, daemon=True)
        self._last_seen, self._changed_at = b"", time.monotonic()
        self._has_seen_owner = False
        self._notice: str | None = None

    def holder(self) -> str | None:
        """Says which job has the directory, if another has."""
        terms = self._store.terms()
        return self._holder(terms[-1]) if terms and Term.parse(terms[-1]).job != self._store.term.job else None

    def _holder(self, term: str) -> str | None:
        home, self._notice = self._store.writer.terms / term, None
        marks = files.names(home)
        if "lease" not in marks or "ended" in marks:
            return None
        owner = _Owner()
        with suppress(FileNotFoundError, ValueError):
            if (data := (home / "lease").read_bytes()) != self._last_seen:
                self._last_seen, self._changed_at = data, time.monotonic()
            owner = _Owner.model_validate_json(data)
        if owner.name and (owner.name, owner.operator) == (self._own.name, self._own.operator):
            return None  # It has been deleted, or this job could not have its name.
        who = f"job {owner.name or Term.parse(term).job} (process {owner.process} on {owner.host})"
        taking = f"This job takes over {self._store.root}, so that one fails if it trains again"
        # Another machine's clock is believed only once it is far behind.
        silent = max(time.monotonic() - self._changed_at, time.time() - owner.renewed - _CLOCK_SKEW_SECONDS)
        may_get_new_leader = owner.has_epochs and self._has_seen_owner and silent < _NEW_LEADER_SECONDS
        if "stopped" in marks or (self._is_dead(owner, term) and not may_get_new_leader):
            if owner.name not in ("", self._own.name):
                self._notice = f"{who} has stopped without finishing. {taking}"
            return None
        if silent > (_LAPSE_WITH_EPOCHS_SECONDS if owner.has_epochs else _LAPSE_SECONDS):
            self._notice = f"{who} has not renewed its claim for {silent:.0f} s. {taking}"
            return None
        self._has_seen_owner = True
        return f"{self._store.root} is in use by {who}"

    def _is_dead(self, owner: _Owner, term: str) -> bool:
        """Only a process on this machine can be known to be."""
        if owner.machine != self._own.machine:
            return False
        if owner.process == os.getpid():
            stop = _stops.get(Term.parse(term).job)
            return stop is None or stop.is_set()
        with suppress(OSError):  # A process that nobody has reaped still takes a signal.
            return "\nState:\tZ" in Path(f"/proc/{owner.process}/status").read_text(errors="replace")
        try:
            os.kill(owner.process, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False

    def acquire(self, *, outbid: bool) -> str | None:
        """Returns a notice if the directory was taken from a job that may come back.

        Without `outbid`, it raises if another job has had the directory since this one last did.
        """
        store, self._notice = self._store, None
        if holder := self.holder():
            raise TakenOver(holder)
        newest = next(map(Term.parse, store.terms()[-1:]), None)
        is_own = newest is not None and newest.job == store.term.job
        if newest and (is_own or outbid):
            store.writer.term = replace(store.term, created=max(store.term.created, newest.created + (not is_own)))
        store.holds_term()
        _stops[store.term.job] = self._stop
        files.put(store.writer.home / "lease", self._text())
        # Each writes before it looks again, so of two that come at once, at least one sees the other.
        others = [] if is_own else [term for term in store.terms() if Term.parse(term).job != store.term.job]
        if others and (holder := self._holder(others[-1])):
            with suppress(FileNotFoundError):
                files.remove_tree(store.writer.home)
            raise TakenOver(holder)
        store.claim()
        if self._renewer.ident is None:
            self._renewer.start()
        return self._notice

    def _text(self) -> str:
        return self._own.model_copy(update={"renewed": time.time()}).model_dump_json()

    def _renew(self) -> None:
        while not self._stop.wait(_RENEW_SECONDS):
            with suppress(Exception):  # The next save reports a store that fails, or a new owner.
                self._store.require_term()
                (self._store.writer.home / "lease").write_text(self._text())

    def stop_renewing(self) -> None:
        self._stop.set()
        if self._renewer.is_alive():
            self._renewer.join()

    def release(self, how: Literal["ended", "stopped"]) -> None:
        """Any rank may call this, although only the leader knows the whole term."""
        own = self._store.term
        for name in self._store.terms():
            if replace(Term.parse(name), created=own.created) == own:
                (self._store.writer.terms / name / how).write_text("")


def _machine() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + str(Path("/proc/self/ns/pid").readlink())
    return socket.gethostname()

"""A checkpoint that the script names, such as "best". It lives in DIRECTORY/named/NAME, where no resume looks."""

from collections.abc import Callable

from reslice._log import log
from reslice._recovery.checkpoints import pending
from reslice._recovery.checkpoints.manifest import Manifest
from reslice._recovery.checkpoints.saving import Saver
from reslice._recovery.checkpoints.store import Store
from reslice._runtimes.base import World
from reslice._state.layout import Layout


class NamedSaver(Saver):
    """The job cannot resume from what this saves, so the operator is not told of it as a checkpoint."""

    def __init__(self, world: World, parent: Store, name: str, layout: Layout, claim: Callable[[], None]) -> None:
        store = Store(str(parent.root / "named" / name), parent.term)

        def claim_both() -> None:
            claim()
            store.claim()

        super().__init__(world, store, layout, 1, claim_both)

    def _require_replaceable(self, step: int) -> None:
        """Whoever owns the directory owns its names."""

    def _prune(self, newest: Manifest) -> None:
        for entry in self._store.entries():
            if entry.step != newest.step:
                self._store.delete(self._store.path(entry.step))

    def _report_success(self, step: int, seconds: float) -> None:
        if self._world.is_leader:
            log.info("saved %s", self._store.path(step))

    def _report_failure(self, step: int, problem: str) -> pending.Failed:
        message = f"cannot save step {step} to {self._store.root}: {problem}"
        self._world.warn("NamedCheckpointFailed", message)
        return pending.Failed(message)

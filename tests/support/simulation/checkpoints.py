"""The checkpoint directory. Like the real store, it refuses a writer once a later epoch has claimed it.

That refusal is meant for a writer that nobody can reach. The planner and the agents must have stopped every other
one by the time that a later epoch has chosen its state, and that is what is checked here.
"""

from tests.support.simulation.invariants import Invariant, require


class Checkpoints:
    def __init__(self, clock):
        self._clock, self._steps, self._writers, self._owner = clock, set(), {}, 0

    def newest(self, ceiling):
        return max((step for step in self._steps if ceiling is None or step <= ceiling), default=None)

    def claim(self, epoch, writer):
        first = self._writers.setdefault(epoch, writer)
        require(first is writer, Invariant.ONE_OWNER, f"{first.host} and {writer.host} both write in epoch {epoch}")

    def take_over(self, epoch, step, ceiling):
        """The epoch has chosen to resume from this step."""
        self._owner = max(self._owner, epoch)
        for older, writer in self._writers.items():
            if writer.alive and writer is not self._writers[epoch]:  # A Pathways head writes in many epochs.
                self._require_stopped(older, writer, "is still running")
        if ceiling is not None and epoch >= max(self._writers):
            self._steps = {saved for saved in self._steps if saved <= step}

    def commit(self, epoch, step):
        """Returns whether the store has accepted it."""
        writer = self._writers[epoch]
        self._require_stopped(epoch, writer, f"commits step {step}")
        accepted = epoch == max(self._writers)
        self._clock.note(writer.host, f"checkpoint of step {step} {'committed' if accepted else 'refused'}")
        if accepted:
            self._steps.add(step)
        return accepted

    def _require_stopped(self, epoch, writer, deed):
        detail = f"the writer of epoch {epoch} on {writer.host} {deed}, but epoch {self._owner} has taken over"
        require(epoch >= self._owner or writer.host.given_up, Invariant.ONE_OWNER, detail)

"""Warns when a run resumes with other code, or another seed, batch size or dataset, than it was trained with."""

from typing import Any

from reslice._data.batches import Rows
from reslice._runtimes.base import World
from reslice._state.flat import Experiment


class ExperimentWatch:
    def __init__(self, world: World, seed: int, source: str | None) -> None:
        self._world = world
        self.current = Experiment(seed=str(seed), source=source)
        self._saved: Experiment | None = None
        """The restored settings. They are compared once, when the script first passes its training data."""
        self._step, self._same_job = 0, False

    def resume(self, step: int, saved: Experiment, *, same_job: bool) -> None:
        if saved.seed not in (None, self.current.seed):
            self._warn(step, f"the seed was {saved.seed} and is now {self.current.seed}, so run.key() gives other keys")
        # A new job or revision may well have new code. Otherwise, the hosts that have not restarted may run the old.
        if same_job and not self._world.directive.revised and saved.source not in (None, self.current.source):
            self._warn(step, "the script, or a module beside it, has been edited. Hosts may now run different code")
        self.current = saved.updated(seed=self.current.seed, source=self.current.source)
        self._saved, self._step, self._same_job = saved, step, same_job

    def on_loop(self, step: int, rows: Rows, global_batch: int, steps: int) -> None:
        """All ranks must call this together, at each `run.batches`."""
        if steps < step:
            return  # A loop that had ended before the restored step.
        saved, self._saved = self._saved, None
        if saved and self._same_job and saved.loop_end == step < steps:
            saved = None  # This is the script's next loop, which may well have other data.
        # After a resize, a barrier would delay the first step, and reading rows from storage would too.
        if saved and self._same_job and saved.loop_end == steps:
            sample = rows.sample() if rows.in_memory else saved.sample
        else:
            sample = self._agree_on_sample(rows)
        self.current = self.current.updated(global_batch=global_batch, rows=len(rows), sample=sample, loop_end=steps)
        self._warn_of_changes(saved)

    def _agree_on_sample(self, rows: Rows) -> str | None:
        own = [len(rows), rows.sample() if rows.in_memory or self._world.is_leader else None]

        def decide(all_: list[list[Any]]) -> list[Any]:
            return [own[1], any(length != own[0] or sample not in (None, own[1]) for length, sample in all_)]

        sample, differs = self._world.agree("dataset", own, decide)
        if differs:
            self._world.warn("DatasetDiffers", "the dataset differs from host to host; seed whatever shuffles it")
        return None if differs or sample is None else str(sample)

    def on_stream(self, global_batch: int) -> None:
        """Called when a script that reads its own batches passes the first one to `run.shard`."""
        saved, self._saved = self._saved, None
        if self.current.loop_end is None:
            self.current = self.current.updated(global_batch=global_batch)
            self._warn_of_changes(saved)
        else:  # The script uses run.batches, so this batch is for an evaluation that comes first.
            self._saved = saved

    def _warn_of_changes(self, saved: Experiment | None) -> None:
        new = self.current
        if saved is None:
            return
        if saved.global_batch not in (None, new.global_batch):
            change = f"the global batch was {saved.global_batch} and is now {new.global_batch}"
            if new.rows and saved.global_batch and new.global_batch:
                change += f", so it reads on from row {self._step * new.global_batch}"
                change += f" and not from row {self._step * saved.global_batch}"
            self._warn(self._step, change)
        if saved.rows not in (None, new.rows):
            self._warn(self._step, f"the dataset had {saved.rows} rows and now has {new.rows}")
        elif saved.sample and new.sample and saved.sample != new.sample:
            self._warn(self._step, "the dataset has other rows, or another order; seed whatever shuffles it")

    def _warn(self, step: int, change: str) -> None:
        self._world.warn("ExperimentChanged", f"the run resumes from step {step}, but {change}")

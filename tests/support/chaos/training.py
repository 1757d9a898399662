"""What has really happened to the training state, whatever the operator believes."""

from reslice.protocol import Fault, Transfer

SNAPSHOT_EVERY = 3


class Training:
    def __init__(self, saves):
        self.saves, self.checkpoints = saves, set()
        self.step = self.commits = 0
        self.may_rewind = False
        """Something abrupt has happened since the last step. Nothing else is an excuse for losing one."""
        self.nan_step = 0
        self.poisoned = False
        """Copies from the step before `nan_step` onwards lead to the same NaN again."""

    def restore(self, snapshots, directive):
        """The step and source of the newest copy that the directive allows."""
        copies = [(step, "snapshot") for step in snapshots if step is not None]
        copies += [(step, "checkpoint") for step in self.checkpoints]
        allowed = [copy for copy in copies if directive.ceiling is None or copy[0] <= directive.ceiling]
        step, source = max(allowed, default=(0, None))
        # A rollback's limit stands until the operator has heard of a step after it.
        excused = self.may_rewind or directive.ceiling is not None
        assert step >= self.step or excused, f"a planned resize went back from step {self.step} to {step}"
        return step, source

    def nan_after(self, step):
        if self.poisoned and step >= self.nan_step - 1:
            return Fault(kind="nonfinite", message="the loss is NaN", step=self.nan_step)
        return None

    def commit(self, step, holders):
        if self.poisoned:  # The job has gone back far enough, and the SDK drops the history that it left.
            self.checkpoints = {saved for saved in self.checkpoints if saved < step}
            for holder in holders:
                holder.snapshot = holder.snapshot if (holder.snapshot or 0) < step else None
        self.step, self.may_rewind, self.poisoned = step, False, False
        self.commits += 1

    def save(self, step, epoch):
        if not self.saves:
            return None
        self.checkpoints.add(step)
        return Transfer(kind="save", step=step, gigabytes=1, seconds=1, epoch=epoch)

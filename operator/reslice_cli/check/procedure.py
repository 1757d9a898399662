"""The straight run, the three interruptions of the other, and what a difference after each of them means.

The size changes last. Until then both runs do the very same arithmetic, so the smallest slip shows.
"""

from dataclasses import dataclass
from pathlib import Path

from reslice._host.settings import CheckPlan
from reslice._trainer.recorder import Step
from reslice_cli import CliError
from reslice_cli.check import scaling
from reslice_cli.check.comparison import Verdict, compare
from reslice_cli.check.runs import Job, running
from reslice_cli.launching.checks import require_launchable
from reslice_cli.launching.outlets import say
from reslice_operator.api.control import Control
from reslice_operator.api.spec import Spec
from reslice_operator.api.wording import counted
from reslice_operator.plan.runtimes import policy_of
from reslice_operator.plan.sizes import misfit, usable_sizes

_STEPS = 10
_FEWEST_STEPS = 4
_UNSEEDED = (
    "Two straight runs would differ too. Seed the initial state, the order of the data and every random generator,"
    " and keep the clock out of the state."
)
_OUTSIDE = (
    "The steps depend on something that a new process does not get back, such as a counter, a learning rate, an"
    " optimizer's state or a random generator. Put it in the state, give it to run.track, or compute it from run.step"
    " or run.key()."
)
_SIZE = (
    "The steps depend on the number of slices or devices. Average over the global batch, give padding no weight, and"
    " draw random numbers for the global batch, not for each device."
)


class Failure(Exception):
    """The check has not passed. The message says why."""


@dataclass(frozen=True)
class _Straight:
    steps: list[Step]
    devices: int
    control: Control
    """Knows which sizes the batch and the state fit."""


def _train_straight(name: str, spec: Spec, root: Path, devices: int) -> _Straight:
    label = f"straight-{devices}"
    plan = CheckPlan(directory=root / label, holds=(_STEPS,), snapshot_every_steps=99, checkpoint_every_steps=99)
    with running(
        name, scaling.scaled_down(spec, plan, scaling.sizes_to_try(spec, devices), devices), plan, label
    ) as job:
        error, steps, status = job.train_until(_STEPS), job.steps(), job.launcher.refresh()
    if error and status.epoch and not steps and (more := scaling.more_devices(spec, devices, error)):
        say(f"The script fails with {counted(devices, 'device')} in a slice. Trying {more}, which its mesh may need.")
        return _train_straight(name, spec, root, more)
    if error:
        raise Failure(f"the script fails with no interruption.\n{error}")
    if (count := steps[-1].number if steps else 0) < _FEWEST_STEPS:
        raise Failure(
            f"the script ends after {counted(count, 'step')}, and a check needs {_FEWEST_STEPS} to interrupt."
        )
    if all(step.leaves == steps[0].leaves for step in steps):
        raise Failure(f"no leaf changes in {count} steps. Give run.commit the state that the step returns.")
    say(f"Trained {count} steps straight through, on {counted(steps[-1].slices, 'slice')}.")
    return _Straight(steps, devices, status.control)


def _size_after_loss(spec: Spec, straight: _Straight) -> int:
    """A script may rely on its size if its job has only one. Then a new slice replaces the lost one."""
    size, usable = straight.steps[-1].slices, usable_sizes(spec.slices, straight.control)
    if not usable:
        raise Failure(f"the job can train on none of its sizes: {misfit(straight.control, spec.slices.allowed[0])}")
    smaller = [other for other in range(1, size) if not misfit(straight.control, other)]
    if len(usable) == 1:
        say(f"No resize is checked, because this job trains only on {counted(usable[0], 'slice')}.")
    elif not smaller:
        say("No resize is checked, because the batch and the state fit only one size that can run here.")
    return max(smaller, key=lambda other: (other in usable, other)) if smaller and len(usable) > 1 else size


def _train_and_compare(job: Job, straight: _Straight, until: int, when: str, advice: str) -> Verdict:
    before = len(job.steps())
    error, steps, last = job.train_until(until), job.steps(), min(until, straight.steps[-1].number)
    if before and steps[before:]:
        first = steps[before]
        source = "a checkpoint" if first.source == "checkpoint" else "memory"
        say(f"Resumed after step {first.start} from {source}, on {counted(first.slices, 'slice')}.")
    verdict = compare(straight.steps, steps)
    if verdict.step:
        findings = "".join(f"  {finding}\n" for finding in verdict.findings)
        raise Failure(f"step {verdict.step} differs from the straight run, {when}:\n{findings}{advice}")
    if error:
        raise Failure(f"the script fails {when}.\n{error}")
    if not steps[before:] or steps[-1].number != last:
        raise Failure(f"the script ends before step {last}, {when}.\n{advice}")
    return verdict


def prove(name: str, spec: Spec, root: Path) -> str:
    """Returns what has been shown. Raises `Failure` otherwise."""
    if not policy_of(spec).has_sdk:
        raise CliError("this job's script does not use the SDK, so its steps cannot be compared")
    require_launchable(spec.model_copy(update={"runtime": "MultiController", "suspend": False}))
    devices = scaling.fewest_devices(spec)
    for note in scaling.differences(spec, devices):
        say(note)
    straight = _train_straight(name, spec, root, devices)
    count, size, later_size = straight.steps[-1].number, straight.steps[-1].slices, _size_after_loss(spec, straight)

    crash, stop, loss = (max(fifths, count * fifths // 5) for fifths in (2, 3, 4))
    plan = CheckPlan(
        directory=root / "interrupted",
        holds=(crash, stop, loss, _STEPS),
        snapshot_every_steps=min(2, crash - 1),
        checkpoint_every_steps=stop - 1,
    )
    small = scaling.scaled_down(spec, plan, (later_size, size), straight.devices)
    with running(name, small, plan, "interrupted") as job:
        _train_and_compare(job, straight, crash, "before any interruption", _UNSEEDED)
        say(f"Training again. Killing a trainer in step {crash}.")
        job.kill_trainer(crash)
        _train_and_compare(job, straight, stop, "after the kill", _OUTSIDE)
        say(f"Killing the whole job in step {stop}, and starting it again.")
    with running(name, small, plan, "resumed") as job:
        _train_and_compare(job, straight, loss, "after the resume from a checkpoint", _OUTSIDE)
        if job.steps()[-1].source != "checkpoint":
            raise Failure("the job has started over, because it had no checkpoint to resume from.")
        say(f"Killing a slice in step {loss}.")
        job.kill_slice()
        resized = f"a resize from {size} slices to {later_size}"
        change, advice = (resized, _SIZE) if later_size != size else ("the replacement of a slice", _OUTSIDE)
        verdict = _train_and_compare(job, straight, _STEPS, f"after {change}", advice)
    return f"{count} steps are the same after a kill, a resume from a checkpoint and {change}.\n{_rounding(verdict)}"


def _rounding(verdict: Verdict) -> str:
    text = f"The loss differs by {verdict.loss:.1g} of its size." if verdict.loss else "No loss differs at all."
    if verdict.leaf:
        text += f" {verdict.furthest_leaf} differs most, by {verdict.leaf:.1g} of its largest step."
    if verdict.noisy:
        text += f" Leaves that follow only rounding errors: {len(verdict.noisy)}, such as {min(verdict.noisy)}."
    return text

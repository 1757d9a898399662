"""What a Program's agent makes of its ranks' output: steps, losses, errors and files."""

import json
import os
import re
import signal
import time
from pathlib import Path

import pytest

from reslice._host.control.progress import Progress
from reslice._host.program.failures import failure_of
from reslice._host.program.output import Console, RankOutput
from reslice._host.program.steps import Step, StepReader
from reslice._host.program.tracker import Tracker
from reslice.protocol import MAX_LOSS_POINTS, Deadlines, Report


def bar(count, total=100, label="", rest="9.1it/s"):
    return f"\r{label} {count * 100 // total:2}%|██▏   | {count}/{total} [00:01<00:09, {rest}]"


@pytest.fixture(scope="module")
def console():
    """Nobody reads it."""
    return Console(os.pipe()[1])


def steps_in(console, data, pattern=None, logs=None):
    seen, (pipe, end) = [], os.pipe()
    reader = StepReader(pattern and re.compile(pattern))
    output = RankOutput(3, pipe, logs, console, reader, lambda _, step: seen.append(step))
    with os.fdopen(end, "wb") as writing:
        writing.write(data if isinstance(data, bytes) else data.encode())
    output.catch_up(60)
    return list(dict.fromkeys(step[:2] for step in seen if step))


OUTPUTS = {
    "Megatron-LM": (
        "  train_iters ........ 500\n [2026-01-02 03:04:05] iteration       20/     500 | consumed samples:  640 |"
        " elapsed time per iteration (ms): 81.2 | lm loss: 7.250000E+00 | loss scale: 1.0 |\n"
        " validation loss at iteration 20 | lm loss value: 7.1E+00 |\nEvaluating iter 1/10\n",
        [(20, 7.25)],
    ),
    "torchtitan": (
        "[titan] INFO - \x1b[31mstep:  7  \x1b[32mloss:  8.12500  \x1b[0mgrad_norm: 1.0\n"
        "[titan] INFO - \x1b[33mvalidate step:  9  \x1b[32mloss:  9.0\n",
        [(7, 8.125)],
    ),
    "MaxText": (
        "completed step: 0, seconds: 1.2, total_weights: 9, loss: 10.500, lm_loss: 3.0\n"
        "Completed eval after train step 4, loss=1.0\n",
        [(0, 10.5)],
    ),
    "plain": (
        "resuming from step 90\nwarmup_steps: 100\nsaved step 3\nstep 1.5 s\n"
        "step 11\nstep 12\nStep 13/20, loss=nan\n\rstep 14",
        [(11, None), (12, None), (13, None), (14, None)],
    ),
    "the Trainer": (
        f"{bar(0)}{bar(11)}\r   \r{{'loss': '2.5', 'epoch': '0.1'}}\n\n{bar(3, 5)}\x1b[A{bar(12)}\n"
        f"{{'train_runtime': '1'}}\n{bar(40, 50)}",
        [(11, None), (11, 2.5), (12, None)],
    ),
    "Lightning": (
        bar(1, 2, "Sanity Checking DataLoader 0:")
        + bar(5, 50, "Epoch 2:", "9it/s, v_num=0, train_loss=0.5")
        + bar(3, 9, "Validation DataLoader 0:"),
        [(105, 0.5)],
    ),
    "other bars": (
        bar(3, label="Downloading shards:")
        + bar(4, label="Evaluating:")
        + bar(5, rest="9 examples/s")
        + bar(6, rest="2MB/s"),
        [],
    ),
    "a bar beside lines": (f"step 3\nstep 4\n{bar(77)}\nstep 5\n", [(3, None), (4, None), (5, None)]),
    "prose": ("Step 1: preparing the data\nStep 2: the model\nwarm up until step 2000\nNamespace(step=0)\n", []),
    "mentions": ("Training starts at step 1\n[eval] step 8 loss 1\nloss 0.5 at step 2\n", [(2, 0.5)]),
    "too large": (f"step {'9' * 30}\nstep 2 loss 1e999\n", [(2, None)]),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_steps_and_losses_are_read_and_nothing_else_passes_for_them(console, name):
    assert steps_in(console, OUTPUTS[name][0]) == OUTPUTS[name][1]


def test_a_pattern_replaces_the_defaults(console):
    text = "step 9\nupdate 1,200 cost 0.5\nupdate x cost y\nupdate 1300 cost y\n"
    assert steps_in(console, text, r"^update (?P<step>\S+) cost (?P<loss>\S+)") == [(1200, 0.5), (1300, None)]


def test_any_bytes_are_kept_while_nobody_reads_the_console(console, tmp_path):
    data = bytes(range(256)) * 1000 + b"x" * 3_000_000 + b"\n" + b"noise\n" * 50_000 + b"step 5 loss 1\n\xff"
    assert steps_in(console, data, logs=tmp_path) == [(5, 1)]
    assert (tmp_path / "3.log").read_bytes() == data


def test_a_full_disk_does_not_stop_the_reading(console, tmp_path):
    (tmp_path / "3.log").symlink_to("/dev/full")
    assert steps_in(console, b"noise\n" * 50_000 + b"step 5 loss 1\n", logs=tmp_path) == [(5, 1)]


class Host:
    def __init__(self):
        self.now = 0.0
        self.progress = Progress("job", lambda: None, lambda: self.now)
        self.tracker = Tracker(self.progress, lambda: self.now)

    def prints(self, *steps):
        for step in steps:
            self.now += 1
            self.tracker.see(0, step)

    def overdue_after(self, seconds):
        self.now += seconds
        self.tracker.check(Deadlines(step=100, save=1000))
        return self.progress.current.training.overdue


def test_only_silence_after_a_step_is_overdue():
    host = Host()
    assert host.overdue_after(5000) is None
    host.prints(Step(1))
    assert host.overdue_after(90) is None
    host.prints(None)  # An evaluation's bar has moved.
    assert host.overdue_after(90) is None
    host.prints(Step(1))
    assert host.overdue_after(20) == 100
    host.prints(Step(2, is_last=True))
    assert (host.overdue_after(900), host.overdue_after(200)) == (None, 1000)


@pytest.mark.parametrize("heard", [50, 20])
def test_a_restart_is_timed_and_its_repeated_steps_are_not_productive(heard):
    host = Host()
    host.prints(*map(Step, range(10, 60, 10)))
    host.now += 2
    host.tracker.leave(1, abrupt=True)
    host.tracker.start(reached=heard)
    host.prints(*map(Step, range(40, 80, 10)))
    host.tracker.begin_saving()
    host.now += 7
    resumed = host.progress.current.training.resumed
    assert (resumed.step, resumed.reached, resumed.downtime, resumed.detect) == (30, 50, 3, 2)
    host.tracker.leave(2, abrupt=False)
    assert host.progress.report().spent[1] == {"replayed": 1, "productive": 2, "saving": 7}


def test_the_loss_curve_spans_the_run_and_fits_a_report():
    host = Host()
    host.prints(*(Step(number, 1 / number) for number in range(1, 1001)))
    steps = [step for step, _ in Report.model_validate_json(host.progress.report().model_dump_json()).training.losses]
    assert (steps[0], steps[-1]) == (1, 1000) and MAX_LOSS_POINTS / 4 < len(steps) <= MAX_LOSS_POINTS
    assert sum(step < 500 for step in steps) > len(steps) / 4


def test_an_error_is_dated_by_its_traceback_and_an_echo_is_known(tmp_path):
    def failure(text, code=1, file=Path("/nonexistent")):
        return failure_of(2, code, text, raised_at, file)

    raised_at = time.time() - 5
    own = failure(b"[rank2]: Traceback\n[rank2]: KeyError: 'x'\nWarning: not destroyed \xff\n")
    assert (own.kind, own.at, own.message.splitlines()[0]) == (
        "crash",
        raised_at,
        "rank 2 exited with code 1: KeyError: 'x'",
    )
    assert failure(b"RuntimeError: [pair.cc:534] Connection closed by peer [10.0.0.1]:80\n").kind == "link"
    for unreachable in (b"No route to host", b"Network is unreachable", b"Connection timed out"):
        assert failure(b"OSError: " + unreachable).kind == "link"
    assert failure(b"step 4\n", -signal.SIGSEGV).message.startswith("rank 2 was ended by signal 11")
    assert failure(b"OSError: Connection reset by peer\n" + b"x\n" * 50 + b"errors.ChildFailedError: \n").kind == "link"
    workers = failure(b"[rank4]: KeyError: 'x'\n[rank5]: OSError: Connection reset by peer\n")
    assert workers.kind == "crash" and workers.message.startswith("rank 4 exited with code 1: KeyError")
    recorded = tmp_path / "error.json"
    recorded.write_text(json.dumps({"message": {"extraInfo": {"py_callstack": "Traceback\nOSError: recorded\n"}}}))
    assert "code 1: OSError: recorded" in failure(b"noise\n", file=recorded).message

"""The tutorial's files and commands, taken from its page. Its install into a new environment is left out."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from reslice_sandbox.processes import tied_to_parent
from reslice_sandbox.sandbox import wait_for
from tests.support.commands import reslice

TUTORIAL = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()


def shows(output, sample):
    """Whether the sample's lines are there in order, with any numbers and spacing, and anything in place of `...`."""

    def pattern(line):
        words = [re.sub(r"\d+(\\\.\d+)?", lambda _: r"[\d.]+", re.escape(word)) for word in line.split()]
        # A kill just after a snapshot leaves nothing newer to rescue.
        return r"\s+".join(word for word in words if word != re.escape("...")).replace("rescue", "(rescue|snapshot)")

    return re.search(".*".join(filter(None, map(pattern, sample.splitlines()))), output, re.DOTALL)


def status_shows(command, sample):
    return shows(reslice(*shlex.split(command)[1:]).out, sample)


@pytest.mark.slow
@pytest.mark.ci
def test_the_tutorials_commands_print_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in re.findall(r"Save this as `(.+?)`.*?```\w+\n(.*?)```", TUTORIAL, re.DOTALL):
        (tmp_path / name).write_text(text)
    (launch, _), *steps = re.findall(r"```sh\n(.*?)\n```(?:\s+```text\n(.*?)```)?", TUTORIAL, re.DOTALL)
    env = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"

    launcher = psutil.Popen(tied_to_parent(shlex.split(launch)), env=env)
    try:
        for command, sample in steps:
            assert sample, command
            if command.startswith("reslice status"):  # The reader repeats it too.
                wait_for(partial(status_shows, command, sample), sample)
                continue
            done = subprocess.run(shlex.split(command), env=env, capture_output=True, text=True)
            assert done.returncode == 0 and shows(done.stdout + done.stderr, sample), done
            assert "drill" not in command or "PASS: 0 steps lost" in done.stdout
        assert launcher.wait(60) == 130
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*launcher.children(recursive=True), launcher]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    report = (tmp_path / "first.html").read_text()
    assert re.search("<h2>Slices.*<h2>Loss.*<h2>Where the time went.*SliceLost.*Growth", report, re.DOTALL)

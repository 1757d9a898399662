"""The command's arguments. What it needs is imported late, so that the other commands start without it."""

from pathlib import Path
from typing import Annotated

import typer

from reslice_cli import CliError, files, manifest
from reslice_cli.file_commands import File, print_problems


def launch(
    file: File, directory: Annotated[Path, typer.Option("--dir", help="Where the job keeps its status and logs.")]
) -> None:
    """Run a MultiController job as processes on this machine, with no Kubernetes."""
    from reslice_cli.launching import checks, foreground
    from reslice_cli.launching.following import say
    from reslice_cli.launching.preparing import prepare
    from reslice_operator.backends.local.directory import JobDirectory, take_lock

    job, *others = manifest.check_file(file)
    if others:
        raise CliError(f"{files.display_name(file)} holds {len(others) + 1} jobs, and a directory runs one")
    if job.spec is None:
        print_problems(file, [job])
        raise typer.Exit(1)
    checks.require_launchable(job.spec)
    home = JobDirectory(directory.resolve())
    home.create()
    try:
        lock = take_lock(home.lock_file)
    except BlockingIOError:
        raise CliError(
            f"a job is still running in {directory}. If its launcher was killed, it ends within its grace period"
        ) from None
    with lock:
        for note in (*checks.differences(job.document, job.spec), *prepare(home, job.name, job.spec)):
            say(note)
        raise typer.Exit(foreground.run(home, lock))

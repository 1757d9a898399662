"""The commands about a running job. They import the Kubernetes client late, so that the others start without it."""

import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from reslice_cli import CliError, hang_drill, slow_drill
from reslice_cli.drill import await_copies, await_verdict, pick_victim, remove_slice, require_recoverable
from reslice_cli.job import JobSource
from reslice_cli.options import Format, Kubeconfig, KubeContext, Namespace, Output
from reslice_cli.output import err, out, plain, print_json
from reslice_cli.stacks import collect, render
from reslice_cli.status import resize_table, show

JobName = Annotated[str | None, typer.Argument(metavar="[JOB]")]
Directory = Annotated[Path | None, typer.Option("--dir", help="The directory of a job that `reslice launch` runs.")]


def _open(
    directory: Path | None,
    kubeconfig: str | None,
    kube_context: str | None,
    namespace: str | None,
) -> AbstractContextManager[JobSource]:
    if directory is None:
        from reslice_cli.cluster import connect

        return connect(kubeconfig, kube_context, namespace)
    if kubeconfig or kube_context or namespace:
        raise CliError(
            "--dir is for a job that has no cluster, so --kubeconfig, --context and --namespace do not apply"
        )
    from reslice_cli.launched import Launched

    return nullcontext(Launched(directory))


def status(
    job: JobName = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it up to date.")] = False,
    directory: Directory = None,
    namespace: Namespace = None,
    kube_context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: Output = None,
) -> None:
    """Show a job's slices, progress, goodput and resizes, or list the jobs."""
    with _open(directory, kubeconfig, kube_context, namespace) as source:
        show(
            lambda: source.job(job) if job else source.default(),
            watch=watch,
            as_json=output is Format.json,
        )


def drill(
    job: JobName = None,
    index: Annotated[int | None, typer.Option("--slice", help="Which slice; the last by default.")] = None,
    warned: Annotated[bool, typer.Option("--warn", help="Give it a grace period, as a preemption does.")] = False,
    slow: Annotated[bool, typer.Option("--slow", help="Hold up its steps, and see whether it is named.")] = False,
    hang: Annotated[bool, typer.Option("--hang", help="Stop one host's steps, and see whether it is named.")] = False,
    below_min: Annotated[
        bool, typer.Option("--below-min", help="Even if too few slices would be left to train, or to keep the state.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for the recovery.")] = 600,
    step_line: Annotated[
        str, typer.Option(help="selfManaged: text that the script logs at each step.")
    ] = "completed step",
    directory: Directory = None,
    namespace: Namespace = None,
    kube_context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: Output = None,
) -> None:
    """Remove a slice from a running job, slow it down or hang it, and judge what the job does."""
    if (slow or hang) and (warned or below_min or slow == hang):
        raise CliError("--slow and --hang each remove no slice, and go with neither --warn, --below-min nor each other")
    verb, done = ("Slow down", "slowed down") if slow else ("Hang", "hung") if hang else ("Remove", "removed")
    with _open(directory, kubeconfig, kube_context, namespace) as source:
        found = await_copies(source, job, timeout)
        victim = pick_victim(found, index, below_min=below_min or slow or hang)
        how = f"slice {victim.index} ({victim.name}) of {source.full_name(found)}"
        if slow:
            slow_drill.require_possible(found)
        elif hang:
            hang_drill.require_possible(found)
            how += f", {hang_drill.cost(found)}"
        else:
            require_recoverable(found, warned=warned, below_min=below_min)
            how += ", with a warning" if warned else ", abruptly"
        if not yes:
            err.print(f"{verb} {how}? [y/N] ", end="", soft_wrap=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise CliError(f"nothing was {done}; answer y, or pass --yes")
        before = await_copies(source, job, timeout)  # The job may have changed while the question stood.
        if pick_victim(before, victim.index, below_min=below_min or slow or hang).uid != victim.uid:
            raise CliError(f"slice {victim.index} has been replaced meanwhile; nothing was {done}")
        if slow:
            err.print(f"Slowing down {how}. Waiting for the job to name it ...", soft_wrap=True)
            verdict = slow_drill.run(source, before, victim, timeout)
        elif hang:
            err.print(f"Hanging {how}. Waiting for the job to name it ...", soft_wrap=True)
            verdict = hang_drill.run(source, before, victim, timeout)
        else:
            require_recoverable(before, warned=warned, below_min=below_min)
            remove_slice(source, before, victim, warned=warned)
            err.print(f"Removed {how}. Waiting for the job to recover ...", soft_wrap=True)
            verdict = await_verdict(source, before, warned=warned, timeout=timeout, step_line=step_line)
    if output is Format.json:
        print_json(
            {
                "passed": verdict.passed,
                "reason": verdict.reason,
                "resize": verdict.resize and verdict.resize.to_json(),
            }
        )
    else:
        if verdict.resize:
            out.print(resize_table(before, [verdict.resize]))
        out.print(f"{'PASS' if verdict.passed else 'FAIL'}: {plain(verdict.reason)}", soft_wrap=True)
    raise typer.Exit(0 if verdict.passed else 1)


def stacks(
    job: JobName = None,
    directory: Directory = None,
    namespace: Namespace = None,
    kube_context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: Output = None,
) -> None:
    """Show where each host's training loop is, grouped, with the odd ones first."""
    with _open(directory, kubeconfig, kube_context, namespace) as source:
        found = collect(source, source.job(job))
    if output is Format.json:
        print_json({"hosts": found.hosts, "groups": [group.to_json() for group in found.groups or ()]})
    else:
        out.print(render(found), soft_wrap=True)


def report(
    job: JobName = None,
    file: Annotated[Path | None, typer.Option("--file", "-f", help="Where to write it; JOB.html by default.")] = None,
    directory: Directory = None,
    namespace: Namespace = None,
    kube_context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: Output = None,
) -> None:
    """Write one self-contained HTML page about a job."""
    from reslice_cli.report import page

    with _open(directory, kubeconfig, kube_context, namespace) as source:
        found = source.job(job)
    file = file or Path(f"{found.name}.html")
    file.write_text(page(found), encoding="utf-8")
    if output is Format.json:
        print_json({"file": str(file)})
    else:
        out.print(f"Wrote {file}", soft_wrap=True)

"""The commands that talk to a cluster. They import its client late, so that the others start without it."""

import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from reslice_cli import CliError
from reslice_cli import report as reports
from reslice_cli.options import Kubeconfig, KubeContext, Namespace, Output, inherited, wants_json
from reslice_cli.output import err, out, plain, print_json
from reslice_cli.status import resize_table, show

if TYPE_CHECKING:
    from reslice_cli.cluster import Cluster

JobName = Annotated[str, typer.Argument(metavar="JOB")]


def _connect(
    context: typer.Context, kubeconfig: str | None, kube_context: str | None, namespace: str | None
) -> "AbstractContextManager[Cluster]":
    from reslice_cli.cluster import connect

    return connect(
        inherited(context, "kubeconfig", kubeconfig),
        inherited(context, "kube_context", kube_context),
        inherited(context, "namespace", namespace),
    )


def status(
    context: typer.Context,
    job: Annotated[str | None, typer.Argument(metavar="[JOB]")] = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it up to date.")] = False,
    namespace: Namespace = None,
    kube_context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: Output = None,
) -> None:
    """Show a job's slices, progress, goodput and resizes, or list the jobs."""
    with _connect(context, kubeconfig, kube_context, namespace) as cluster:
        show(
            lambda: cluster.job(job) if job else cluster.jobs(),
            watch=watch,
            as_json=wants_json(context, output),
        )


def drill(
    context: typer.Context,
    job: JobName,
    index: Annotated[int | None, typer.Option("--slice", help="Which slice; the last by default.")] = None,
    warned: Annotated[bool, typer.Option("--warn", help="Give it a grace period, as a preemption does.")] = False,
    below_min: Annotated[bool, typer.Option("--below-min", help="Even if too few slices would be left.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for the recovery.")] = 600,
    namespace: Namespace = None,
    kube_context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: Output = None,
) -> None:
    """Remove a slice from a running job, and judge its recovery."""
    from reslice_cli.drill import await_verdict, pick_victim, remove_slice

    with _connect(context, kubeconfig, kube_context, namespace) as cluster:
        victim = pick_victim(cluster.job(job), index, below_min=below_min)
        manner = "with a warning" if warned else "abruptly"
        how = f"slice {victim.index} ({victim.name}) of {cluster.namespace}/{job}, {manner}"
        if not yes:
            err.print(f"Remove {how}? [y/N] ", end="", soft_wrap=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise CliError("nothing was removed; answer y, or pass --yes")
        before = cluster.job(job)  # The job may have changed while the question stood.
        if pick_victim(before, victim.index, below_min=below_min).uid != victim.uid:
            raise CliError(f"slice {victim.index} has been replaced meanwhile; nothing was removed")
        remove_slice(cluster, before, victim, warned=warned)
        err.print(f"Removed {how}. Waiting for the job to recover ...", soft_wrap=True)
        verdict = await_verdict(cluster, before, warned=warned, timeout=timeout)
    if wants_json(context, output):
        print_json(
            {
                "passed": verdict.passed,
                "reason": verdict.reason,
                "resize": verdict.resize and verdict.resize.to_json(),
            }
        )
    else:
        if verdict.resize:
            out.print(resize_table([verdict.resize]))
        out.print(f"{'PASS' if verdict.passed else 'FAIL'}: {plain(verdict.reason)}", soft_wrap=True)
    raise typer.Exit(0 if verdict.passed else 1)


def report(
    context: typer.Context,
    job: JobName,
    file: Annotated[Path | None, typer.Option("--file", "-f", help="Where to write it; JOB.html by default.")] = None,
    namespace: Namespace = None,
    kube_context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: Output = None,
) -> None:
    """Write one self-contained HTML page about a job."""
    with _connect(context, kubeconfig, kube_context, namespace) as cluster:
        found = cluster.job(job)
    file = file or Path(f"{found.name}.html")
    file.write_text(reports.page(found), encoding="utf-8")
    if wants_json(context, output):
        print_json({"file": str(file)})
    else:
        out.print(f"Wrote {file}", soft_wrap=True)

"""`reslice nodes`: the nodes that jobs have found bad, in a namespace or in the user's Slurm cluster."""

import asyncio
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from enum import StrEnum
from typing import Annotated

import typer
from rich.table import Table

from reslice_cli import CliError
from reslice_cli.options import Kubeconfig, KubeContext, Namespace
from reslice_cli.output import ago, duration, err, out, plain, print_json, table
from reslice_operator.api.nodes import BadNode, readable
from reslice_operator.backends.slurm import commands
from reslice_operator.backends.slurm.bad_nodes import HomeStore
from reslice_operator.control.backend import NodeStore


class Format(StrEnum):
    json = "json"
    names = "name"


def nodes(
    forget: Annotated[list[str] | None, typer.Option(metavar="NODE", help="Take this node off the list.")] = None,
    namespace: Namespace = None,
    kube_context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    output: Annotated[
        Format | None, typer.Option("--output", "-o", help="Print JSON, or the names for `sbatch --exclude=`.")
    ] = None,
) -> None:
    """List the nodes that jobs have found bad, and that new slices avoid."""
    slurm = None if namespace or kube_context or kubeconfig else _slurm_cluster()
    forget = [node for each in forget or () for node in each.split(",") if node]  # As `-o name` prints them.
    store: NodeStore
    with ExitStack() as stack:
        if slurm:
            store, runner = (home := HomeStore(slurm)), stack.enter_context(asyncio.Runner())
            where = str(home.directory)
        else:
            from reslice_cli.cluster import connect

            cluster = stack.enter_context(connect(kubeconfig, kube_context, namespace))
            store, runner, where = cluster.bad_nodes, cluster.runner, f"namespace {cluster.namespace}"
        entries = runner.run(store.read())
        listed = readable(entries)
        if damaged := sorted(entries.keys() - listed.keys()):
            err.print(plain(f"Ignoring damaged entries in {where}: {', '.join(damaged)}"), soft_wrap=True)
        if unknown := set(forget) - {each.node for each in listed.values()}:
            raise CliError(f"{', '.join(sorted(unknown))} is not on the list in {where}; nothing was forgotten")
        if forget:
            runner.run(store.change({key: None for key, each in listed.items() if each.node in forget}))
            err.print(f"Forgot {', '.join(forget)}.", soft_wrap=True)
    bad = [each for each in listed.values() if each.until > time.time() and each.node not in forget]
    if output is Format.names:
        names = {each.node for each in bad}
        with suppress(commands.SlurmError):  # sbatch refuses a job that excludes a node which no longer exists.
            names &= commands.known_nodes() if slurm and names else names
        print(",".join(sorted(names)))
    elif output is Format.json:
        print_json([each.to_json() for each in bad])
    else:
        out.print(_table(bad) if bad else plain(f"No bad nodes are listed in {where}."), soft_wrap=not bad)


def _slurm_cluster() -> str | None:
    return os.environ.get("SLURM_CLUSTER_NAME") or (commands.cluster_name() if shutil.which("scontrol") else None)


def _table(bad: Sequence[BadNode]) -> Table:
    rows = ((b.node, ago(b.time), duration(b.until - time.time()), b.job, b.cause, b.evidence) for b in bad)
    return table(["Node", ">Ago", ">Expires in", "Job", "Cause", "Evidence"], rows)

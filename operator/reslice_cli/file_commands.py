"""The commands that read a manifest, and need no cluster."""

import json
from dataclasses import asdict
from typing import Annotated

import typer
import yaml

from reslice_cli import files, manifest
from reslice_cli.options import Format, Namespace, Output
from reslice_cli.output import err, out, plain, print_json
from reslice_cli.rendering import jobsets
from reslice_operator.api.wording import counted

File = Annotated[str, typer.Argument(metavar="FILE", help="YAML or JSON; - for standard input.")]


def print_problems(file: str, jobs: list[manifest.Checked]) -> None:
    for problem in sorted((problem for job in jobs for problem in job.problems), key=lambda problem: problem.line):
        place = f"{files.display_name(file)}:{problem.line}: {'warning: ' * problem.warning}{problem.field}"
        err.print(plain(f"{place}: {problem.message}"), soft_wrap=True)


def validate(file: File, namespace: Namespace = None, output: Output = None) -> None:
    """Check a manifest as the API server would, and for what would lose the run on a cluster."""
    jobs = manifest.check_file(file)
    valid = all(job.is_valid for job in jobs)
    if output is Format.json:
        print_json({"valid": valid, "problems": [asdict(problem) for job in jobs for problem in job.problems]})
    else:
        print_problems(file, jobs)
        for job in jobs:
            if job.is_valid and (spec := job.spec):
                slices, hosts = spec.slices, counted(spec.slices.total * spec.shape.hosts, "host")
                size = f"{slices.min} to {slices.max} slices of {spec.accelerator}, {counted(slices.spares, 'spare')}"
                out.print(f"{job.name} is valid: {spec.runtime}, {size}, {hosts} in all", soft_wrap=True)
    raise typer.Exit(0 if valid else 1)


def render(file: File, namespace: Namespace = None, output: Output = None) -> None:
    """Print the JobSets that the operator would create."""
    jobs = manifest.check_file(file)
    print_problems(file, jobs)
    if not all(job.spec for job in jobs):
        raise typer.Exit(1)
    rendered = [each for job in jobs if job.spec for each in jobsets(job.document["metadata"], job.spec, namespace)]
    if output is Format.json:
        print_json({"apiVersion": "v1", "kind": "List", "items": rendered})
    else:
        print(yaml.safe_dump_all(json.loads(json.dumps(rendered)), sort_keys=False), end="")  # Copied, to drop aliases.

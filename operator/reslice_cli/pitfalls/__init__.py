"""Mistakes that the API server lets through. Without a warning they would surface only once the job runs."""

from collections.abc import Iterator

from reslice_cli.documents import Mapping
from reslice_cli.pitfalls import accelerators, fields, names, slices, storage
from reslice_cli.pitfalls.template import Template
from reslice_cli.problems import Problem
from reslice_operator.api.spec import Spec


def warnings(job: Mapping, spec: Spec) -> Iterator[Problem]:
    template = Template(job["spec"], spec)
    for check in (fields.check, accelerators.check, names.check, storage.check):
        for line, message in check(template):
            yield Problem(line, "spec.template", message, warning=True)
    yield from slices.check(job, spec)

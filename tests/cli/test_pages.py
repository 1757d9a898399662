"""What `reslice status` and `reslice report` show."""

import io
import re
from dataclasses import replace

from rich.console import Console

from reslice_cli import report, status
from reslice_cli.job import TrainingJob
from reslice_operator.api.resize import ResizeSeconds
from reslice_operator.api.status import Edit, NamedCheckpoint
from tests.support.manifests import manifest
from tests.support.model import Toy

NASTY = '<script>alert("x")</script> [red]{{ 7 * 7 }}[/bold] \x1b[2J'


def job_with(**stored):
    resource = manifest() | stored
    resource["metadata"]["creationTimestamp"] = "2027-01-15T08:00:00Z"
    return TrainingJob.of(resource)


def hurt_by(text):
    toy = Toy().start()
    toy.kill(0, 1, message=text)
    toy.run(15)
    edits, named = (Edit(time=0, step=1, changes=(text,)),), (NamedCheckpoint(name="best", step=7),)
    status = replace(toy.status, message=text, advice=text, edits=edits, named_checkpoints=named)
    return job_with(status=status.to_json())


def shown(view, width=200):
    console = Console(file=io.StringIO(), markup=False, width=width)
    console.print(view)
    return console.file.getvalue()


def test_the_report_keeps_text_as_text_and_fetches_nothing():
    page = report.page(hurt_by(NASTY))
    assert "&lt;script&gt;alert(&#34;x&#34;)&lt;/script&gt; [red]{{ 7 * 7 }}" in page
    assert not re.search(r"<script|src=|href=|url\(|@import", page)
    assert re.findall(r'<rect class="(\w+)"', page)[:5] == [
        "Pending",
        "Active",
        "Pending",
        "Settling",
        "Active",
    ]


def test_the_report_spells_out_control_characters():
    page = report.page(hurt_by("a\0b\x1b[2J"))
    assert r"a\x00b\x1b[2J" in page
    assert not set(page) & {"\0", "\x1b"}


def test_status_keeps_text_as_text():
    for view in (status.detail(hurt_by(NASTY)), status.overview([hurt_by(NASTY)])):
        assert r"[red]{{ 7 * 7 }}[/bold] \x1b[2J" in shown(view)


def test_a_job_that_has_recovered_still_shows_its_warnings_with_its_edits_and_named_checkpoints():
    job = hurt_by("boom")
    text, page = shown(status.detail(job)), report.page(job)
    assert re.search(r"Warnings.*SliceLost +1 +slice 0.*Edits.* 1 +boom", text, re.S)
    assert "named checkpoints: best (step 7)" in text
    assert re.search(r"<h2>Warnings.*<td>SliceLost.*named/best<td>7.*<h2>Edits.*<p>boom", page, re.S)
    assert re.search(r"% +2 +boom", shown(status.overview([job])))


def test_no_word_of_a_resize_is_broken_at_80_columns():
    seconds = ResizeSeconds(total=3, detect=1, swap=1, resume=1)
    widest = {"step": 100_000, "cause": "NonFiniteLoss", "restored_from": "checkpoint", "seconds": seconds}
    resize = replace(hurt_by("").status.resizes[0], **widest)
    table = status.resize_table(job_with(), [resize])
    assert re.search("100000 .* NonFiniteLoss +checkpoint", shown(table, width=80))


def test_a_job_that_no_operator_has_seen_says_so():
    assert "no operator has picked this job up" in shown(status.detail(job_with()))
    assert "The job has no slices yet" in report.page(job_with())

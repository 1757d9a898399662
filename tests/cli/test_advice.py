"""Someone who is paged learns from the status alone what the job is waiting for, since when, and what to do."""

import ast
import dataclasses
import inspect
import json
import re
from pathlib import Path
from typing import get_args

import pytest

from reslice.protocol import Fault, Greeting, Notice, Resumed
from reslice_cli.output import moment
from reslice_cli.status import detail
from reslice_operator.api.requests import Requests
from reslice_operator.api.spec import Snapshot, Spec
from reslice_operator.api.status import Phase, Status
from reslice_operator.api.terms import Terms
from reslice_operator.plan.observed import Obstacle
from reslice_operator.plan.reporting import history, summary
from reslice_operator.plan.reporting.advice import ADVICE
from tests.cli.test_pages import job_with, shown
from tests.operator.test_planner_bad_hosts import timed
from tests.operator.test_planner_pathways import Cluster
from tests.operator.test_planner_program import ProgramToy
from tests.support.manifests import edited, spec
from tests.support.model import Toy

LAUNCHED, RUN = Terms("/my runs/a"), Terms("/my runs/a", has_manifest=False)


class Job(Toy):
    """Its spec has generations, and its backend can be made to say more."""

    def __init__(self, terms=Terms(), **changes):  # noqa: B008
        super().__init__(
            **{"checkpoint": {"directory": "/c"}, "slices": {"min": 2, "max": 3, "settleSeconds": 0}} | changes
        )
        self.requests, self.seen = Requests(terms=terms), {"generation": 1}

    def observe(self):
        return dataclasses.replace(super().observe(), **self.seen)

    def edit(self, **changes):
        super().edit(**changes)
        self.seen["generation"] += 1

    def freeze(self):
        for each in self.slices.values():
            each.frozen = True


def obstacles():
    """The reasons that any backend gives."""
    sources = (path.read_text() for path in (Path(summary.__file__).parents[2] / "backends").rglob("*.py"))
    nodes = (node for source in sources if "Obstacle(" in source for node in ast.walk(ast.parse(source)))
    calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Obstacle"]
    return sorted({ast.literal_eval(call.args[0]) for call in calls})


def lose(job, *indexes, room=None):
    job.room = 3 - len(indexes) if room is None else room
    for index in indexes:
        job.kill(index)


def compile_for_long(job):
    lose(job, 0)
    job.run(1, train=False)
    job.say(1, phase="user"), job.say(2, phase="compile")
    job.now += 62
    job.run(1, train=False)


def flap(job):
    lose(job, 0, room=3)
    for _ in range(40):
        job.plan()
        job.schedule()
        if any(record.index == 0 and record.name in job.slices and not record.ended for record in job.status.slices):
            job.kill(0)
        job.run(0.25)


def fail_an_edit(job):
    job.edit(snapshot=Snapshot(every_steps=3))
    job.run(5, train=False)
    job.say(0, fault=Fault(kind="error", message="typo"))


def without_storage(**edit):
    def act(job):
        job.saves_fail = True
        job.edit(**edit)

    return act


def requeue(job):
    job.at(0).suspended, job.at(0).pod = True, None


def stranger(job):
    report = {"version": 1, "job": "uid", "epoch": 1}
    job.seen["other_versions"] = {job.at(0).pod.uid: Greeting.model_validate({"report": report})}


def refuse(reason):
    def act(job):
        lose(job, 0)
        job.seen["refusal"] = Obstacle(reason, "the backend's words")

    return act


def in_use(job):
    lose(job, 0)
    job.run(1, train=False)
    job.say(1, phase="user", notices=(Notice(reason="CheckpointDirectoryInUse", message="in use by job b"),))


CASES = [
    # What happens, for how many seconds, the phase, the reason of Degraded, what it waits for, and the advice.
    (lambda job: None, 1, "Running", None, "training on 3 of 3", "Training"),
    (lambda job: lose(job, 0), 9, "Running", "BelowMax", "0/3 nodes are available", "NoRoom"),
    (lambda job: lose(job, 0, 1), 9, "Waiting", "BelowMax", "1 of the 2 slices needed", "NoRoom"),
    (requeue, 9, "Running", "BelowMax", "slice 0 is Queued", "Queued"),
    (flap, 0, "Running", "BelowMax", r"SliceLost +\d+ +slice 0", "Flapping"),
    (lambda job: job.edit(slices={"sizes": [2]}), 3, "Running", "BelowMax", "does not list 3", "Parked"),
    (compile_for_long, 0, "Resizing", "BelowMax", "is compiling", "Starting"),
    (in_use, 0.5, "Waiting", "BelowMax", "in use by job b", "DirectoryInUse"),
    (lambda job: job.say(0, divides=7), 5, "Waiting", "BelowMax", "divides the batch", "NoSize"),
    (lambda job: job.say(0, save_error="disk full"), 1, "Running", None, "disk full", "SaveFailed"),
    (lambda job: (job.freeze(), job.edit(suspend=True)), 2, "Resizing", "BelowMax", "checkpointing", "Checkpointing"),
    (lambda job: job.edit(suspend=True), 3, "Suspended", None, "suspend is set|asked to stop", "Suspended"),
    (without_storage(suspend=True), 3, "Waiting", "BelowMax", "only copy: disk full", "OnlyCopy"),
    (without_storage(snapshot=Snapshot(every_steps=3)), 5, "Running", "EditDeferred", "disk full", "EditDeferred"),
    (fail_an_edit, 3, "Waiting", "EditFailed", "typo", "EditFailed"),
    (Job.freeze, 20, "Running", "Unheard", "no host of the job reaches", "Unheard"),
    (stranger, 1, "Running", "OtherVersion", "speaks version 1", "OtherVersion"),
    (lambda job: job.say(0, finished=True), 1, "Succeeded", None, "has finished", "Succeeded"),
    (lambda job: job.say(0, fault=Fault(kind="error", message="KeyError")), 5, "Failed", None, "KeyError", "Failed"),
    *((refuse(reason), 3, "Running", reason, "the backend's words", reason) for reason in obstacles()),
]
FOR_CLUSTERS = ("Queued", "Unresponsive", "JobSetRefused", "NoPods", "Unreadable", "Workload")


def assert_tells(status, phase, reason, waits_for, topic, began, terms):
    degraded = next(each for each in status.conditions if each.type == "Degraded")
    assert (status.phase, degraded.reason if degraded.status == "True" else None) == (phase, reason)
    advice = (terms.directory and ADVICE[topic].launched) or ADVICE[topic].cluster
    assert re.fullmatch(".+".join(map(re.escape, re.split(r"\{.*?\}", advice))), status.advice)
    since = degraded.last_transition_time if phase == "Running" and reason else status.since
    assert since >= int(began) or (phase, reason) == ("Running", None)
    text = shown(detail(job_with(status=status.to_json())), width=1000)
    assert re.search(waits_for, text) and f"since {moment(since)}" in text and status.advice in text
    if terms.directory and not topic.startswith(FOR_CLUSTERS):
        assert not re.search(r"kubectl|spec\.(suspend|pods|logs|workloads)|\bpods\b|operator's Service", status.advice)
        assert "spec.suspend" not in text


@pytest.mark.parametrize("terms", [Terms(), LAUNCHED], ids=["cluster", "launched"])
@pytest.mark.parametrize("case", CASES, ids=[f"{case[2]}-{case[-1]}" for case in CASES])
def test_the_status_says_what_for_since_when_and_what_to_do(case, terms):
    act, seconds, *expected = case
    job = Job(terms).start()
    began = job.now
    act(job)
    assert_tells(job.run(seconds, train=act is not in_use), *expected, began, terms)
    if job.status.phase != "Running":
        job.run(1.5, train=False)
        writes = job.writes
        job.run(3, train=False)
        assert job.writes == writes, "nothing has changed"


def test_a_new_job_and_a_deferred_scaling_have_advice_too():
    job = Job()
    assert_tells(job.plan(), "Pending", None, "0 of the 2 slices needed", "Arriving", job.now, Terms())
    cluster = Cluster(checkpoint={"directory": "/c"})
    cluster.run(save_error="disk full")
    cluster.spec = edited(cluster.spec, slices=edited(cluster.spec.slices, min=1, max=1))
    status = cluster.run()
    assert_tells(status, status.phase, "ScalingDeferred", "disk full", "ScalingDeferred", cluster.now, Terms())


def test_a_slow_slice_a_silent_one_and_a_program_without_steps_have_advice_too():
    status = timed(Job().start(), (3, 0, 0), (3, 2, 2), (3, 0, 0))
    assert_tells(status, "Running", None, "holds up each step", "SliceSlow", 0, Terms())
    cluster = Cluster(slices={"min": 1, "max": 2, "settleSeconds": 0})
    cluster.run(unresponsive=(1,))
    status = cluster.run(epoch=2, resumed=Resumed(step=5, source="snapshot"))
    assert_tells(status, "Running", "BelowMax", "slice 1 is Unresponsive", "Unresponsive", 0, Terms())
    assert_tells(ProgramToy().run(3, train=False), "Running", None, "hangs cannot be seen", "NoSteps", 0, Terms())


def test_a_step_that_is_overdue_has_advice_until_it_ends():
    job = Job().start()
    for index in range(3):
        job.say(index, overdue=20)
    assert job.run(2, train=False).advice.startswith("`reslice stacks job` shows where each host is")
    for index in range(3):
        job.say(index, overdue=None)
    assert job.run(2).advice == "Nothing."


@pytest.mark.parametrize(
    ("phase", "words", "topic"),
    [("save", "is waiting for a save", "SaveOverdue"), ("user", "is in run.phase", "Paused")],
)
def test_a_running_job_says_what_has_long_kept_it_from_a_step(phase, words, topic):
    job = Job().start()
    job.say(1, phase=phase, stalled=50)
    assert job.run(2, train=False).advice == "Nothing."
    job.say(1, stalled=130)
    assert_tells(job.run(2, train=False), "Running", None, f"no step for 2 minutes: .* {words}", topic, 0, Terms())
    assert job.run(2).advice == "Nothing."


def test_the_history_keeps_why_an_edit_failed():
    job = Job().start()
    fail_an_edit(job)
    assert any(each.reason == "EditFailed" and "typo" in each.message for each in job.run(3).warnings)


def test_the_cases_cover_every_phase_and_every_reason_of_degraded():
    planners = re.findall(r'return True, "(\w+)"', inspect.getsource(summary._degradation))
    assert {*planners, *obstacles()} == {case[3] for case in CASES} - {None} | {"ScalingDeferred"}
    assert set(get_args(Phase)) == {case[2] for case in CASES} | {"Pending"}


def test_advice_names_only_commands_and_fields_that_exist():
    names = {name for advice in ADVICE.values() for name in re.findall(r"\{(.*?)\}", " ".join(filter(None, advice)))}
    schema = Spec.model_json_schema()
    fields = {name for model in (schema, *schema["$defs"].values()) for name in model["properties"]}
    assert {part for name in names for part in name.split(".")} - fields == {
        *("stacks", "stop", "kill", "logs", "pods", "workloads")
    }


def test_the_user_of_reslice_run_reads_of_flags():
    job = Job(RUN).start()
    lose(job, 0)
    assert job.run(9).advice.endswith("with more nodes or a lower --nnodes.")
    job.edit(max_restarts=0)
    assert job.run(1).edits[-1].changes == ("--max-restarts: default → 0",)


def test_a_warning_is_kept_once_and_a_flood_of_others_does_not_push_it_out():
    job = Job().start()
    job.say(1, notices=(Notice(reason="ExperimentChanged", message="another seed"),))
    job.run(3)
    job.restart_operator()
    for number in range(100):
        job.run(0.25)
        job.say(0, notices=(Notice(reason="Flood" + "x" * (number % 20), message=f"{number} {'long ' * 700}"),))
    first, *_, last = warnings = job.run(1).warnings
    assert (first.reason, first.message, first.count, last.count) == ("ExperimentChanged", "another seed", 1, 5)
    assert len(warnings) == history.MAX_WARNINGS
    assert len(json.dumps(job.status.to_json())) < 40_000


def test_each_edit_is_kept_with_what_it_changed_but_no_variables_value():
    def template(rate, token):
        command, env = ["python", "a.py", "--lr", rate, "--seed", "1"], [{"name": "TOKEN", "value": token}]
        return spec(command=command, container={"env": env}).template

    job = Job(template=template("1e-3", "secret").to_json()).start()
    job.edit(template=template("3e-4", "other secret"), slices={"max": 4})
    (edit,) = job.run(5).edits
    assert edit.changes == ("command: --lr 1e-3 → --lr 3e-4", "env: changed", "slices.max: 3 → 4")
    assert "secret" not in json.dumps(job.status.to_json())
    for number in range(30):
        job.edit(max_restarts=10 + number)
        job.plan()
    assert (len(job.status.edits), job.status.edits[-1].changes) == (history.MAX_EDITS, ("maxRestarts: 38 → 39",))


def test_named_checkpoints_outlast_the_hosts_that_reported_them():
    job = Job().start()
    job.say(0, named=(("best", 5),))
    job.run(1)
    job.edit(suspend=True)
    assert [(each.name, each.step) for each in job.run(3).named_checkpoints] == [("best", 5)]


def test_a_status_of_an_earlier_release_gets_its_time_from_the_condition():
    job = Job().start()
    job.run(30)
    since, stored = job.status.since, job.status.to_json()
    job.status = Status.from_json({name: stored[name] for name in stored.keys() - {"since", "observedSpec"}})
    assert (job.run(1).since, job.status.edits) == (int(since), ())

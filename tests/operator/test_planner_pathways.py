"""The Pathways head's own ways of going wrong."""

from collections import Counter
from dataclasses import replace

import pytest

from reslice._host.control import events
from reslice._host.control.progress import Progress
from reslice.protocol import DRAIN_SECONDS, FINISHED_NOTE, Fault, Report, Resumed, Transfer
from reslice_operator.api.status import Status
from reslice_operator.backends.kubernetes import views
from reslice_operator.backends.kubernetes.views import Node, Pod, PodGroup
from reslice_operator.plan.actions import Delete, ReplaceWorker, StopHost
from reslice_operator.plan.observed import Exit, Heard, Observed
from reslice_operator.plan.planner import plan
from tests.support.manifests import spec
from tests.support.messages import changed
from tests.support.model import START, observed

WITH_A_SPARE = {"min": 1, "max": 2, "spares": 1, "settleSeconds": 0}


class Cluster:
    """A running job with a head and its workers, whose pods each test changes."""

    def __init__(self, **changes):
        self.spec = spec(**{"runtime": "Pathways", "slices": {"min": 2, "max": 2}} | changes)
        self.now, self.status, self.report, self.changes = START, Status(), {"ready": True, "expendable": 0}, {}
        self.orphans = ()
        self.replaced, self.listening_since = Counter(), START
        self.name = plan(self.spec, Observed("job", "uid"), self.status, self.now).status.control.controller.name
        self.run(), self.run()
        self.run(epoch=1, step=5, resumed=Resumed(step=0))
        assert self.status.phase == "Running"

    def run(self, seconds=1, **report):
        self.now, self.report, jobs = self.now + seconds, self.report | report, {}
        for role in ("head-0", *(f"worker-{index}" for index in range(self.spec.slices.total))):
            heard = Heard(changed(Report(job="uid"), **self.report), self.now) if role == "head-0" else None
            fields = {"running": True, "node": Node(role, role), "heard": heard} | self.changes.get(role, {})
            name, uid = f"{self.name}-pathways-{role}", f"{role}/{self.replaced[role]}"
            jobs[name] = PodGroup(name, uid, (Pod(role, uid, slice_name=name, slice_uid=uid, **fields),))
        pods = tuple(job.hosts[0] for job in jobs.values()) + self.orphans
        jobsets = {self.name: PodGroup(self.name, "js", workers=jobs)}
        seen = observed(self.spec, jobsets, pods, self.now, self.listening_since)
        self.last = plan(self.spec, seen, self.status, self.now)
        self.status = Status.from_json(self.last.status.to_json())
        return self.status

    def warn(self, index):
        role = f"worker-{index}"
        self.changes[role] = {"node": Node(role, role, warnings={"label maintenance": float("inf")})}
        return self.run()

    def replace(self, index):
        """The worker has a new Job, while the old one's pod runs out its grace period."""
        role = f"worker-{index}"
        job = {"slice_name": f"{self.name}-pathways-{role}", "slice_uid": f"{role}/{self.replaced[role]}"}
        self.orphans += (Pod("old", "old", running=True, node=Node(role, role), deadline=self.now + 600, **job),)
        self.replaced[role] += 1
        self.changes[role] = {}

    @property
    def deletions(self):
        return [action for action in self.last.actions if isinstance(action, Delete | ReplaceWorker | StopHost)]

    @property
    def draining(self):
        return self.last.directives.common.head.draining

    def lose(self, index):
        """Kills a worker. From the next run on, it has a new Job."""
        role = f"worker-{index}"
        self.changes[role] = {"exit": Exit(137), "running": False}
        self.run()
        self.replaced[role] += 1
        self.changes[role] = {"running": False, "node": None}
        self.run(unresponsive=(index,))

    @property
    def relaunched(self):
        return self.status.control.controller.name != self.name


def test_a_head_that_hangs_on_a_lost_slice_is_replaced_at_no_cost_to_the_budget():
    cluster = Cluster()
    cluster.changes["worker-1"] = {"exit": Exit(137)}
    assert cluster.run().epoch == 2
    assert cluster.run(fault=Fault(kind="hang", message="too slow")).restarts == 0
    assert cluster.relaunched


def test_an_evicted_head_that_exits_with_0_has_not_succeeded():
    cluster = Cluster()
    cluster.changes["head-0"] = {"exit": Exit(0), "disruption": "EvictionByEvictionAPI"}
    assert (cluster.run().finished, cluster.status.restarts, cluster.relaunched) == (False, 0, True)


def test_a_workers_unreachable_node_counts_only_once_steps_have_stopped():
    cluster = Cluster()
    cluster.changes["worker-0"] = {"node": Node("worker-0", "worker-0", ready="Unknown")}
    assert cluster.run(stalled=1).epoch == 1
    assert cluster.run(stalled=45).slices[0].state == "Lost"


def test_a_job_that_waits_long_for_unresponsive_slices_starts_again_from_its_checkpoint():
    cluster = Cluster(checkpoint={"directory": "/c"})
    cluster.run(unresponsive=(0, 1))
    assert (cluster.run(800, epoch=2).phase, cluster.relaunched) == ("Waiting", False)
    cluster.run(200)
    assert cluster.relaunched


def test_steps_that_the_head_took_while_the_operator_was_away_are_not_counted_as_lost():
    cluster = Cluster(slices={"min": 1, "max": 2})
    cluster.changes["worker-1"] = {"exit": Exit(137), "running": False}
    recovery = Resumed(step=20, source="snapshot", reached=22, downtime=3)
    epoch = cluster.run(step=60, resumed=recovery).epoch
    head = Progress("uid", lambda: None)
    head.announce_training(resumed=recovery)
    head.adopt(epoch, resized=True)
    (resize,) = cluster.run(epoch=epoch, resumed=head.current.training.resumed).resizes
    assert (resize.to, resize.step, resize.steps_lost) == (1, 20, 2)


def test_a_slice_that_awaits_capacity_does_not_cast_doubt_on_those_that_train():
    cluster = Cluster(slices={"min": 1, "max": 2})
    cluster.lose(1)
    cluster.changes["worker-0"] = {"node": Node("worker-0", "worker-0", ready="Unknown")}
    assert cluster.run(epoch=2, stalled=1).slices[0].state == "Active"
    assert cluster.run(unresponsive=(0, 1)).slices[0].state == "Lost"


@pytest.mark.parametrize(("end", "state"), [(Exit(1), "Pending"), (Exit(exceeded="node"), "Lost")])
def test_a_worker_that_fails_at_its_start_is_replaced_only_if_the_kubelet_will_not_restart_it(end, state):
    cluster = Cluster()
    cluster.lose(1)
    cluster.changes["worker-1"] = {"exit": end, "running": False}
    assert cluster.run().slices[1].state == state


def test_one_missed_probe_after_a_long_wait_does_not_cost_the_jobset():
    cluster = Cluster(checkpoint={"directory": "/c"})
    cluster.lose(1)
    cluster.run(epoch=2, phase="paused")
    assert cluster.run(1000).phase == "Waiting"
    del cluster.changes["worker-1"]
    cluster.run(unresponsive=(0, 1))
    assert (cluster.run().slices[0].state, cluster.relaunched) == ("Unresponsive", False)


@pytest.mark.parametrize("timeline_is_whole", [True, False])
def test_one_missed_probe_does_not_cost_the_jobset_although_another_slice_has_long_been_silent(timeline_is_whole):
    cluster = Cluster(slices={"min": 1, "max": 2}, checkpoint={"directory": "/c"})
    cluster.run(unresponsive=(1,))
    cluster.run(epoch=2, resumed=Resumed(step=5, source="snapshot"))
    cluster.run(1000, step=900)
    if not timeline_is_whole:
        cluster.status = replace(cluster.status, timeline=())
    assert (cluster.run(unresponsive=(0, 1)).phase, cluster.relaunched) == ("Waiting", False)
    cluster.run(1000)
    assert cluster.relaunched


def test_a_restarted_operator_keeps_a_jobset_whose_slices_may_have_begun_to_answer():
    cluster = Cluster(checkpoint={"directory": "/c"})
    assert cluster.run(unresponsive=(0, 1)).phase == "Waiting"
    cluster.changes["head-0"], cluster.listening_since = {"heard": None}, cluster.now + 1000
    cluster.run(1000)
    assert not cluster.relaunched


def test_a_replacement_that_runs_but_never_answers_leads_to_a_new_jobset():
    cluster = Cluster(checkpoint={"directory": "/c"})
    cluster.lose(1)
    cluster.changes["worker-1"] = {"scheduled_at": cluster.now}
    assert cluster.run(800, epoch=2, phase="paused").slices[1].state == "Pending"
    assert (cluster.run(200).slices[1].state, cluster.relaunched) == ("Unresponsive", False)
    cluster.run(1000)
    assert cluster.relaunched


def test_a_silent_slice_stays_out_until_a_restarted_operator_has_heard_the_head():
    cluster = Cluster(slices={"min": 1, "max": 2, "settleSeconds": 0})
    cluster.run(unresponsive=(1,))
    cluster.run(epoch=2, resumed=Resumed(step=5, source="snapshot"))
    cluster.changes["head-0"] = {"heard": None}
    assert (cluster.run().slices[1].state, cluster.status.epoch) == ("Unresponsive", 2)


def test_a_growth_that_is_withdrawn_before_the_head_has_moved_is_no_resize():
    cluster = Cluster(slices={"min": 1, "max": 2, "settleSeconds": 0})
    cluster.run(unresponsive=(1,))
    cluster.run(epoch=2, resumed=Resumed(step=5, source="snapshot"))
    assert cluster.run(unresponsive=()).active_slices == 2
    head = Progress("uid", lambda: None)
    head.announce_training(resumed=cluster.report["resumed"])
    head.adopt(cluster.run(unresponsive=(1,)).epoch, resized=False)
    status = cluster.run(epoch=head.current.epoch, resumed=head.current.training.resumed)
    assert (status.phase, [(resize.from_, resize.to) for resize in status.resizes]) == ("Running", [(2, 1)])


def test_a_head_that_has_shrunk_by_itself_gets_one_new_epoch_although_all_slices_answer():
    cluster = Cluster(slices={"min": 1, "max": 2})
    assert [cluster.run(ahead=True).epoch for _ in range(3)] == [2, 2, 2]


def paused_and_removed(index):
    cluster = Cluster(slices=WITH_A_SPARE)
    cluster.warn(index)
    cluster.run(epoch=2, resumed=None, expendable=1)
    cluster.replace(index)
    return cluster


@pytest.mark.parametrize("index", [0, 2], ids=["member", "spare"])
def test_a_warned_job_is_deleted_only_once_the_head_has_paused_with_the_state_safe(index):
    cluster = Cluster(slices=WITH_A_SPARE)
    assert (cluster.warn(index).epoch, cluster.draining, cluster.last.directives.common.graceful) == (2, 1, True)
    for report in ({"expendable": 1}, {"epoch": 2, "resumed": None, "expendable": 0}):
        cluster.run(**report)
        assert (cluster.deletions, cluster.status.epoch) == ([], 2)
    assert cluster.last.wake_at < cluster.now + 0.5
    cluster.run(expendable=1)
    uid = f"worker-{index}/0"
    assert cluster.deletions == [
        StopHost(f"worker-{index}", uid, grace=1),
        ReplaceWorker(f"{cluster.name}-pathways-worker-{index}", uid),
    ]
    assert (cluster.draining, cluster.status.control.epoch.resize.cause) == (1, "SliceWarned")


@pytest.mark.parametrize("end", ["the probe misses a slice", "the pods are gone", "the time is up"])
def test_the_head_stays_paused_for_as_long_as_the_deleted_worker_may_answer(end):
    cluster = paused_and_removed(0)
    cluster.run(), cluster.run(DRAIN_SECONDS - 5)
    assert cluster.draining == 1
    if end == "the pods are gone":
        cluster.orphans = ()
    cluster.run(5 if end == "the time is up" else 1, unresponsive=(1,) if "probe" in end else ())
    assert (cluster.draining, cluster.status.epoch) == (0, 2)


def test_a_replacement_is_not_ready_while_the_worker_before_it_may_answer_in_its_place():
    cluster = paused_and_removed(0)
    cluster.run()
    assert cluster.run().slices[0].state == "Pending"
    cluster.orphans = ()
    assert cluster.run().slices[0].healthy


def test_a_second_warning_during_a_drain_waits_until_the_state_would_survive_both():
    cluster = paused_and_removed(0)
    cluster.run(epoch=cluster.warn(1).epoch)
    assert (cluster.draining, cluster.deletions) == (2, [])
    cluster.run(expendable=2)
    assert {action.uid for action in cluster.deletions} == {"worker-1/0"}


def test_a_silent_slice_is_not_taken_for_the_warned_one():
    cluster = Cluster(slices=WITH_A_SPARE)
    cluster.warn(0)
    assert (cluster.run(unresponsive=(0,)).slices[0].state, cluster.deletions) == ("Draining", [])
    cluster.run(epoch=cluster.status.epoch, resumed=None, expendable=1)
    cluster.replace(0)
    cluster.run()
    assert cluster.draining == 1, "that slice was silent before the Job was deleted"


@pytest.mark.parametrize(("silent", "states"), [((1,), {"Draining"}), ((0, 1), {"Lost"})])
def test_when_every_slice_is_warned_none_is_taken_for_the_silent_one_while_any_answers(silent, states):
    cluster = Cluster()
    cluster.warn(0), cluster.warn(1)
    assert {record.state for record in cluster.run(unresponsive=silent).slices} == states


@pytest.mark.parametrize("mesh_broken", [False, True])
def test_a_head_whose_mesh_has_outlived_every_member_checkpoints_before_the_job_waits(mesh_broken):
    slices = {"min": 1, "max": 1, "spares": 1, "settleSeconds": 0}
    cluster = Cluster(slices=slices, checkpoint={"directory": "/c"})
    cluster.changes["worker-0"] = {"exit": Exit(137), "running": False}
    cluster.changes["worker-1"] = {"disruption": "PreemptionByScheduler"}
    cluster.run(unresponsive=(1,), mesh_broken=mesh_broken)
    assert cluster.last.directives.common.save is not mesh_broken


def test_a_head_that_gave_up_waiting_for_the_operator_is_paused_again():
    cluster = Cluster(slices=WITH_A_SPARE)
    cluster.warn(0)
    assert cluster.run(epoch=2, resumed=Resumed(step=5, source="snapshot")).epoch == 3
    assert (cluster.draining, cluster.deletions) == (1, [])


def test_losing_a_job_that_counts_as_a_spare_begins_an_epoch_if_the_head_was_training_on_it():
    cluster = Cluster(slices=WITH_A_SPARE)
    cluster.lose(2)
    assert cluster.status.epoch == 1
    assert [cluster.run(mesh_broken=True).epoch for _ in range(2)] == [2, 2]
    assert cluster.status.control.epoch.resize.cause == "SliceLost"


@pytest.mark.parametrize(
    ("last_report", "end", "succeeds"),
    [
        ({"phase": "returned", "finished": True}, Exit(0), True),
        ({"phase": "returned", "finished": True}, Exit(3, message=FINISHED_NOTE), False),
        ({"phase": "step"}, Exit(0), False),
        ({"phase": "returned"}, Exit(0), False),
        (None, Exit(0), False),
        (None, Exit(0, message=FINISHED_NOTE), True),
    ],
)
def test_a_head_succeeds_only_if_its_script_finished(last_report, end, succeeds):
    """With no last report, the operator was away when the head ended."""
    cluster = Cluster()
    cluster.changes["head-0"] = {"exit": end} | ({} if last_report else {"heard": None})
    status = cluster.run(**last_report or {})
    assert (status.phase == "Succeeded", status.restarts) == (succeeds, 0 if succeeds else 1)


@pytest.mark.parametrize("phase", ["step", "returned"])
def test_an_exception_fails_the_job_although_a_shell_around_the_head_exits_with_0(phase):
    cluster = Cluster()
    cluster.changes["head-0"] = {"exit": Exit(0)}
    status = cluster.run(phase=phase, fault=Fault(kind="error", message="KeyError"))
    assert (status.phase, status.message) == ("Failed", "pod head-0: KeyError")


def test_a_head_that_has_saved_before_its_error_fails_the_job_at_once_with_that_step():
    cluster, save = (
        Cluster(checkpoint={"directory": "/c"}),
        Transfer(kind="save", step=4, gigabytes=1, seconds=1),
    )
    status = cluster.run(save=save, fault=Fault(kind="error", message="KeyError"))
    assert (status.phase, status.epoch, status.message) == ("Failed", 1, "pod head-0: KeyError\nStep 4 is saved.")


def test_a_devices_error_is_tried_in_place_and_then_under_a_new_head_which_avoids_those_nodes():
    cluster, fault = Cluster(checkpoint={"directory": "/c"}), Fault(kind="device", message="Core halted")
    assert (cluster.run(fault=fault).epoch, cluster.relaunched, cluster.last.directives.common.save) == (
        2,
        False,
        False,
    )
    assert (cluster.run(epoch=2).epoch, cluster.last.directives.common.save) == (3, True)
    cluster.run(epoch=3, fault=None, phase="paused")
    cluster.run(epoch=4)
    assert cluster.last.actions[-1].avoid == ("worker-0", "worker-1")
    cluster.name = cluster.status.control.controller.name
    cluster.run(epoch=0, phase="idle"), cluster.run()
    cluster.run(epoch=cluster.status.epoch, phase="step", fault=fault)
    status = cluster.run(epoch=cluster.status.epoch, fault=None, phase="paused")
    assert (status.phase, status.message.endswith("the likely cause.\nStep 5 is saved.")) == ("Failed", True)


def test_a_new_head_that_never_calls_main_has_not_succeeded():
    cluster = Cluster()
    control = cluster.status.control
    unready = replace(control.controller, fingerprint=None)
    cluster.status = replace(cluster.status, control=replace(control, controller=unready))
    cluster.changes["head-0"] = {"exit": Exit(0), "heard": None}
    status = cluster.run()
    assert not status.finished
    assert "without running a @reslice.elastic function" in status.control.last_crash


@pytest.mark.parametrize("adopted", [True, False])
def test_a_rewind_is_recorded_although_the_operator_had_replaced_its_epoch_before_the_first_step(adopted):
    cluster, head = Cluster(slices=WITH_A_SPARE), Progress("uid", lambda: None)

    def resume(epoch, step, source):
        head.leave(epoch, abrupt=True)
        head.apply(events.Restored(step=step, source=source))
        head.apply(events.Committed(step=step + 1, loss=1, replayed=True))

    cluster.lose(0)
    cluster.lose(1)
    assert cluster.status.epoch == 3
    resume(2, 2, "checkpoint")
    if adopted:
        head.adopt(3, resized=False, resizing_since=cluster.last.directives.common.head.resizing_since)
    else:
        resume(3, 3, "snapshot")
    (resize,) = cluster.run(epoch=3, resumed=head.current.training.resumed).resizes
    assert (resize.epoch, resize.restored_from, resize.step, resize.steps_lost) == (3, "checkpoint", 2, 3)


@pytest.mark.parametrize(
    ("container", "ended", "is_lost"),
    [("pathways-proxy", "09", True), ("pathways-rm", "09", True), ("pathways-rm", "01", False), ("logs", "09", False)],
)
def test_a_server_that_restarts_under_the_head_has_it_replaced_at_once(container, ended, is_lost):
    end = {"exitCode": 137, "reason": "OOMKilled", "finishedAt": f"2027-01-01T00:00:{ended}Z"}
    running = {"running": {"startedAt": "2027-01-01T00:00:05Z"}}
    seen = views.pod(
        {
            "metadata": {"name": "head", "uid": "head", "creationTimestamp": "2027-01-01T00:00:00Z"},
            "spec": {"containers": [{"name": "trainer"}]},
            "status": {
                "containerStatuses": [{"name": "trainer", "state": running}],
                "initContainerStatuses": [{"name": container, "state": running, "lastState": {"terminated": end}}],
            },
        }
    )
    cluster = Cluster(checkpoint={"directory": "/c"})
    cluster.changes["head-0"] = {"server_failure": seen.server_failure}
    assert (cluster.run().restarts, cluster.relaunched) == (is_lost, is_lost)
    assert (f"{container} of pod head exited with code 137 (OOMKilled)" in cluster.status.control.last_crash) == is_lost

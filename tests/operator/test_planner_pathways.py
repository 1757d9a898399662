"""The Pathways head's own ways of going wrong."""

from reslice._progress import Progress
from reslice.protocol import Fault, Report, Resumed
from reslice_operator.api.status import Status
from reslice_operator.plan.observed import Exit, Heard, Job, JobSet, Node, Observed, Pod
from reslice_operator.plan.planner import plan
from tests.support.manifests import spec
from tests.support.model import START


class Cluster:
    """A running job with a head and two workers, whose pods each test changes."""

    def __init__(self, **changes):
        self.spec = spec(**{"runtime": "Pathways", "slices": {"min": 2, "max": 2}} | changes)
        self.now, self.status, self.report, self.changes = START, Status(), {"ready": True}, {}
        self.name = plan(self.spec, Observed("job", "uid"), self.status, self.now).status.control.head.job_set
        self.run(), self.run()
        self.run(epoch=1, step=5, resumed=Resumed(step=0))
        assert self.status.phase == "Running"

    def run(self, seconds=1, **report):
        self.now, self.report, jobs = self.now + seconds, self.report | report, {}
        for role in ("head-0", "worker-0", "worker-1"):
            heard = Heard(Report(job="uid", **self.report), self.now) if role == "head-0" else None
            fields = {"running": True, "node": Node(role, role), "heard": heard} | self.changes.get(role, {})
            name = f"{self.name}-pathways-{role}"
            jobs[name] = Job(name, name, pods=(Pod(role, role, **fields),))
        pods = tuple(job.pods[0] for job in jobs.values())
        observed = Observed("job", "uid", 1, START, {self.name: JobSet(self.name, "js", jobs=jobs)}, pods, START)
        self.status = plan(self.spec, observed, self.status, self.now).status
        return self.status

    @property
    def relaunched(self):
        return self.status.control.head.job_set != self.name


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
    head.announce(resumed=recovery)
    head.adopt(epoch, resized=True)
    (resize,) = cluster.run(epoch=epoch, resumed=head.current.resumed).resizes
    assert (resize.to, resize.step, resize.steps_lost) == (1, 20, 2)

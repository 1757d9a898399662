"""The Slurm backend's decisions. tests/slurm runs it under a real Slurm."""

import asyncio
import dataclasses
import os
import time

import pytest
from aiohttp import ClientSession, WSServerHandshakeError, web

from reslice_operator.api.health import HealthNotes, Verdict
from reslice_operator.api.status import Status, with_control
from reslice_operator.backends.local import controller
from reslice_operator.backends.local.credentials import Credentials
from reslice_operator.backends.local.directory import JobDirectory, take_lock, write_json
from reslice_operator.backends.slurm.allocation import Allocation, scratch
from reslice_operator.backends.slurm.backend import SlurmBackend
from reslice_operator.backends.slurm.commands import hostnames, parse_job
from reslice_operator.backends.slurm.launcher import gpu_options, reason_to_leave
from reslice_operator.backends.slurm.links import Links
from reslice_operator.backends.slurm.locking import take_directory
from reslice_operator.backends.slurm.memory import memory_limit
from reslice_operator.backends.slurm.messages import NODE_PATH, NodeReport, node_identity
from reslice_operator.backends.slurm.steps import Steps
from reslice_operator.control.backend import BackendError
from reslice_operator.control.listener import serving
from reslice_operator.control.reconciler import Reconciler
from reslice_operator.plan.actions import Create
from tests.support.manifests import manifest

NODES = ("n1", "n2", "n3", "n4")
RECORD = """JobId={id} ArrayJobId=7 ArrayTaskId={task} JobName=my NodeList=x ArrayTaskId=9
   JobState=RUNNING Reason=None Dependency=(null)
   Requeue=1 Restarts=2 BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime=00:00:04 TimeLimit=04:00:00 TimeMin=N/A
   StartTime=1000 EndTime=15400 Deadline=N/A
   PreemptEligibleTime=1000 PreemptTime=None
   ReqNodeList=(null) ExcNodeList=(null)
   NodeList=n[{task}1-{task}2]
   BatchHost=n{task}1
   Comment=Restarts=0 JobState=FAILED

"""


def test_one_task_of_an_array_is_read_whatever_its_name_and_comment_say():
    job = parse_job("7", RECORD.format(id=71, task=1) + RECORD.format(id=7, task=2))
    assert (job.id, job.state, job.restarts, job.batch_host, job.nodes) == ("7_2", "RUNNING", 2, "n21", ("n21", "n22"))


@pytest.mark.parametrize(("left", "leaves"), [(301, False), (299, True)])
def test_a_long_job_leaves_five_minutes_before_its_limit(left, leaves):
    job = parse_job("7", RECORD.format(id=7, task=2))
    assert bool(reason_to_leave(job, 0, job.ends - left)) == leaves


def test_a_node_without_a_manager_is_tried_less_and_less_often(tmp_path):
    steps = Steps(JobDirectory(tmp_path))
    assert [now for now in range(31) if steps.due(["n2"], now)] == [2, 6, 14, 30]
    assert not steps.due([], 31)
    assert [now for now in range(32, 36) if steps.due(["n2"], now)] == [34]


@pytest.fixture
def home(tmp_path):
    home = JobDirectory(tmp_path)
    home.create()
    scratch(home).mkdir()
    stamps = {"name": "job", "uid": "uid", "generation": 1, "creationTimestamp": 0}
    write_json(home.job_file, manifest() | {"metadata": stamps})
    Credentials(home.private).create("127.0.0.1")
    Allocation(job_id="1", restarts=0, began=50, nodes=NODES, host="", port=1, saved_step=0, fruitless=0).write(home)
    return home


def parts(home):
    links = Links(NODES, Credentials(home.private), lambda: None)
    return SlurmBackend(home, Allocation.read(home), links, lambda: None), links


def test_an_evicted_node_is_never_used_again_and_a_suspect_one_only_as_the_last(home):
    async def place():
        backend, _ = parts(home)
        verdicts = [Verdict(time=at, slice_name="", cause="SliceSlow", place=n) for n, at in (("n1", 60), ("n3", 40))]
        await backend.store(with_control(Status(), health=HealthNotes(verdicts=tuple(verdicts))))
        job = await backend.load()
        for name in "abcd":
            await backend.perform(job, Create(name, avoid=("n2",)))
        return [host.node and host.node.name for host in backend.observe(job, {}, time.time())[1]]

    assert asyncio.run(place()) == ["n3", "n4", "n2", None]


def test_an_excluded_node_is_not_used_even_as_the_last(home):
    async def place():
        backend, _ = parts(home)
        job = await backend.load()
        for name in "abcd":
            await backend.perform(job, Create(name, exclude=("n1",)))
        return [host.node and host.node.name for host in backend.observe(job, {}, time.time())[1]]

    assert asyncio.run(place()) == ["n2", "n3", "n4", None]


def test_a_controller_ends_with_its_job_although_a_slice_still_waits_for_nodes(home):
    async def finish():
        home.edit({"ttlSecondsAfterFinished": 0})  # The planner then asks only for the job's deletion.
        backend, _ = parts(home)
        await backend.store(Status(phase="Succeeded", finished_at=time.time()))
        await backend.perform(await backend.load(), Create("spare", exclude=NODES))
        reconciler = Reconciler(backend, "secret", 1)
        planning = asyncio.create_task(reconciler.run())
        await asyncio.wait_for(controller._until_done(home, backend, reconciler, os.getppid()), 30)
        planning.cancel()
        return reconciler.latest[0].groups

    assert list(asyncio.run(finish())) == ["spare"]


def test_a_controller_whose_job_has_gone_on_elsewhere_plans_nothing(home):
    backend, _ = parts(home)
    dataclasses.replace(Allocation.read(home), restarts=1).write(home)
    assert asyncio.run(backend.load()) is None


def test_a_silent_node_is_blamed_but_not_for_the_controllers_own_pause(home):
    _, links = parts(home)
    began = time.time()

    def hear(nodes, after):
        for node in nodes:
            links.receive(node, NodeReport(), began + after)
            links[node].socket = object()
        return [node for node in NODES if links.is_unreachable(node, began + after)]

    assert hear(NODES, 0) == hear(["n1"], 100) == []
    assert [hear(NODES[:3], after) for after in (105, 110, 114, 116)] == [[], [], [], ["n4"]]


def test_only_a_managers_own_token_opens_its_connection(home):
    async def try_tokens():
        links, credentials = parts(home)[1], Credentials(home.private)
        application = web.Application()
        application.router.add_get(NODE_PATH, links.serve)
        own = credentials.token(node_identity("n1"))
        async with serving(application, "127.0.0.1", 0) as port, ClientSession(f"http://127.0.0.1:{port}") as session:
            for token in ("", own.replace("n1", "n2"), credentials.token("a-host"), credentials.token("node/n9")):
                with pytest.raises(WSServerHandshakeError, match="401"):
                    await session.ws_connect(NODE_PATH, headers={"Authorization": f"Bearer {token}"})
            async with session.ws_connect(NODE_PATH, headers={"Authorization": f"Bearer {own}"}) as socket:
                await socket.send_json({})
                assert "beat" in await socket.receive_json()

    asyncio.run(try_tokens())


def test_a_list_of_nodes_is_expanded_without_scontrol():
    assert hostnames("a[08-10,15],b,r[1-2]n[9]-ib") == ("a08", "a09", "a10", "a15", "b", "r1n9-ib", "r2n9-ib")


def test_a_step_asks_for_each_nodes_gpus_and_uneven_nodes_are_refused():
    def options(*counts):
        lines = "".join(f"     Nodes=n{n} CPU_IDs=0 Mem=1 GRES=gpu:h100:{n}(IDX:0),nic:1(IDX:0)\n" for n in counts)
        return gpu_options(parse_job("7", f"{RECORD.format(id=7, task=2)}{lines}   TresPerJob=gres/gpu:9\n"))

    assert options(4, 4) == ["--gres=gpu:4"]
    with pytest.raises(BackendError, match="--gpus-per-node"):
        options(4, 5)


def test_where_steps_cannot_reach_each_other_there_is_only_one(tmp_path, monkeypatch):
    steps, started = Steps(JobDirectory(tmp_path), single=True), []
    monkeypatch.setattr(steps, "_spawn", lambda command, _: started.append(command))
    steps.start(NODES)
    steps.start(["n2"])
    assert ["--nodelist=n1,n2,n3,n4" in command for command in started] == [True]


@pytest.mark.parametrize(
    ("line", "job", "name", "unlimited"),
    [
        ("0::/job/task", "job", "memory.max", "max"),
        ("4:memory:/job/task", "memory/job", "memory.limit_in_bytes", 2**63),
    ],
)
def test_the_memory_limit_is_found_above_the_tasks_own_cgroup(tmp_path, line, job, name, unlimited):
    (tmp_path / job / "task").mkdir(parents=True)
    (tmp_path / job / "task" / name).write_text(f"{unlimited}\n")
    (tmp_path / "membership").write_text(f"3:cpu:/other\n{line}\n")
    assert memory_limit(tmp_path / "membership", tmp_path) is None
    (tmp_path / job / name).write_text("5000\n")
    assert memory_limit(tmp_path / "membership", tmp_path) == 5000


def test_a_lock_that_an_ended_allocation_has_left_is_broken_and_no_other(home, monkeypatch):
    def take(job_id, restarts):
        monkeypatch.setenv("SLURM_JOB_ID", job_id)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        return take_directory(home)

    monkeypatch.setenv("PATH", "")
    with take_lock(home.lock_file), pytest.raises(BackendError, match="still running"):
        take("7", "0")
    home.sign_of_life.touch()
    with take("7", "0"), take("7", "1"):
        with pytest.raises(BackendError, match="another Slurm allocation"):
            take("8", "0")
        home.sign_of_life.unlink()
        take("8", "0").close()

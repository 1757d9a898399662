"""How the list of bad nodes is kept, and what `reslice nodes` makes of it."""

import asyncio
import json
import time
from dataclasses import replace
from unittest import mock

import pytest

from reslice_operator.api.health import Verdict
from reslice_operator.backends.slurm.bad_nodes import HomeStore
from reslice_operator.control.backend import Job
from reslice_operator.control.node_list import KEPT_SECONDS, NodeList
from reslice_operator.plan.actions import Create
from tests.support.commands import reslice


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("SLURM_CLUSTER_NAME", "ours")
    monkeypatch.setattr("reslice_operator.backends.slurm.commands.known_nodes", lambda: {"n1", "n2", "n3"})
    return HomeStore("ours")


def verdict(node, age=0):
    facts = {"slice_name": "s", "cause": "SliceSlow", "evidence": "[red]slow \x1b", "blames_node": True}
    return Verdict(time=time.time() - age, node=node, place=node, **facts)


def tell(nodes, *verdicts, uid="uid"):
    job = Job("gpt", uid, spec=None, status=None)
    return asyncio.run(nodes.write(job, nodes.take_news(verdicts, time.time())))


def avoided(store):
    return asyncio.run(NodeList(store).avoided_by(Create("slice", avoid=("own",)))).avoid


def test_jobs_add_to_one_list_and_take_back_only_their_own_entries(store):
    assert reslice("nodes", "-o", "name").out == "\n"
    first, mine = NodeList(store), [verdict("n1"), verdict("n2")]
    tell(first, *mine)
    tell(NodeList(store), verdict("n2"), verdict("retired"), uid="another")
    assert (avoided(store), avoided(HomeStore("theirs"))) == (("n1", "n2", "own", "retired"), ("own",))
    assert reslice("nodes", "-o", "name").out == "n1,n2\n"
    assert r"[red]slow \x1b" in reslice("nodes").out
    tell(first, *(replace(each, blames_node=False) for each in mine))
    assert avoided(store) == ("n2", "own", "retired")


def test_a_forgotten_node_does_not_come_back_and_a_typo_forgets_nothing(store):
    nodes, found = NodeList(store), verdict("n1")
    tell(nodes, found)
    assert "n7 is not on the list" in reslice("nodes", "--forget", "n1", "--forget", "n7").err
    assert "error: n7 is not on the list" in reslice("nodes", "--forget", "n1,n7").err
    assert [each["node"] for each in json.loads(reslice("nodes", "-o", "json").out)] == ["n1"]
    assert "No bad nodes" in reslice("nodes", "--forget", "n1").out
    tell(nodes, found, verdict("n2"))
    tell(NodeList(store), replace(found, time=found.time - 600))  # After a restart.
    assert avoided(store) == ("n2", "own")


def test_an_entry_expires_and_the_next_writer_removes_it(store):
    nodes = NodeList(store)
    tell(nodes)
    tell(nodes, verdict("n1", age=KEPT_SECONDS + 1))
    assert (avoided(store), len(list(store.directory.iterdir()))) == (("own",), 1)
    tell(nodes, verdict("n2"))
    assert (avoided(store), len(list(store.directory.iterdir()))) == (("n2", "own"), 1)


def test_a_damaged_entry_spoils_no_other(store):
    tell(NodeList(store), verdict("n1"))
    good = json.loads(next(store.directory.iterdir()).read_text())
    wrong = [{"node": "a b"}, {"until": "soon"}, {"until": float("nan")}, {"place": 7}]
    for number, text in enumerate([b"", b"\xff{", b"[]", *(json.dumps(good | each).encode() for each in wrong)]):
        (store.directory / f"{number}.json").write_bytes(text)
    (store.directory / "folder.json").mkdir()
    result = reslice("nodes", "-o", "name")
    assert (avoided(store), result.out, result.code) == (("n1", "own"), "n1\n", 0)
    assert "damaged entries" in result.err


def test_a_list_that_cannot_be_written_or_that_hangs_costs_only_the_list(store, tmp_path):
    (tmp_path / "reslice").touch()
    (event,) = tell(NodeList(store), verdict("n1"))
    assert (event.reason, avoided(store)) == ("NodeNotListed", ("own",))
    with mock.patch("reslice_operator.control.node_list._READ_SECONDS", 0.01):
        assert avoided(mock.Mock(read=asyncio.Event().wait)) == ("own",)

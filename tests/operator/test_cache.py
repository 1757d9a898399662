"""The cache stays right when events are late, repeated or missing."""

import asyncio

from reslice_operator.api import JOB_UID_LABEL
from reslice_operator.backends.kubernetes import resync
from reslice_operator.backends.kubernetes.cache import Cache
from reslice_operator.backends.kubernetes.client import NODES, PODS


def node(name, version, ready="True"):
    metadata = {"name": name, "uid": name, "resourceVersion": str(version)}
    return {"metadata": metadata, "status": {"conditions": [{"type": "Ready", "status": ready}]}}


def readiness(cache):
    return {uid: entry.view.ready for uid, entry in cache.entries[NODES].items()}


def test_a_late_event_neither_rewinds_an_object_nor_brings_it_back():
    cache = Cache(lambda *_: None)
    cache.put(NODES, node("a", 2, "False"))
    cache.put(NODES, node("a", 1))
    cache.drop(NODES, "b")
    cache.put(NODES, node("b", 1))
    assert readiness(cache) == {"a": "False"}


def test_a_resync_mends_all_that_a_frozen_watch_has_missed(monkeypatch):
    monkeypatch.setattr(resync, "_WATCH_LAG_SECONDS", 0)
    truth = {"changed": node("changed", 8, "False"), "added": node("added", 9), "same": node("same", 3)}
    fetched = []

    class Server:
        async def metadata_pages(self, path, selector):
            yield {
                "metadata": {"resourceVersion": "10"},
                "items": list(truth.values()) if path == NODES.path() else [],
            }

        async def get(self, path):
            fetched.append(path.rpartition("/")[2])
            return truth[fetched[-1]]

    cache = Cache(lambda *_: None)
    for body in (node("changed", 1), node("deleted", 2), node("same", 3), node("newer than the listing", 11)):
        cache.put(NODES, body)
    asyncio.run(resync.resync(Server(), cache, None))
    assert readiness(cache) == {
        "changed": "False",
        "added": "True",
        "same": "True",
        "newer than the listing": "True",
    }
    assert sorted(fetched) == ["added", "changed"]


def test_a_change_to_a_node_wakes_the_jobs_that_have_a_pod_on_it():
    wakes = []
    cache = Cache(lambda job, _: wakes.append(job))
    for uid, job, node_name in [("p", "one", "a"), ("q", "one", "a"), ("r", "two", "a"), ("s", "three", "b")]:
        metadata = {"name": uid, "namespace": "n", "uid": uid, "labels": {JOB_UID_LABEL: job}}
        metadata |= {"resourceVersion": "1", "creationTimestamp": "2027-01-01T00:00:00Z"}
        cache.put(PODS, {"metadata": metadata, "spec": {"containers": [{"name": "trainer"}], "nodeName": node_name}})
    for version, (gone, woken) in enumerate([("p", ["one", "two"]), ("q", ["two"]), ("r", [])]):
        cache.drop(PODS, gone)
        wakes.clear()
        cache.put(NODES, node("a", version, ready=str(version)))
        assert sorted(wakes) == woken


def test_only_a_pod_that_starts_or_stops_running_is_urgent():
    wakes = []
    cache = Cache(lambda job, urgent: wakes.append((job, urgent)))
    metadata = {"name": "p", "namespace": "n", "uid": "p", "labels": {JOB_UID_LABEL: "job"}}
    for version, state in enumerate([{"waiting": {}}, {"running": {}}, {"terminated": {"exitCode": 137}}]):
        body = {
            "metadata": metadata | {"resourceVersion": str(version), "creationTimestamp": "2027-01-01T00:00:00Z"},
            "spec": {"containers": [{"name": "trainer"}]},
            "status": {"containerStatuses": [{"name": "trainer", "state": state}]},
        }
        cache.put(PODS, body)
    cache.drop(PODS, "p")
    assert wakes == [("job", False), ("job", True), ("job", True), ("job", False)]


def test_a_pod_that_cannot_be_read_stays_as_it_was_and_hides_no_other():
    def pod(name, version, index):
        metadata = {"name": name, "namespace": "n", "uid": name, "resourceVersion": str(version)}
        metadata |= {"annotations": {"batch.kubernetes.io/job-completion-index": index}}
        return {
            "metadata": metadata | {"creationTimestamp": "2027-01-01T00:00:00Z"},
            "spec": {"containers": [{"name": "a"}]},
        }

    cache = Cache(lambda *_: None)
    for body in (pod("old", 1, "3"), pod("old", 2, "9" * 5000), pod("new", 3, "9" * 5000), pod("other", 4, "1")):
        cache.put(PODS, body)
    assert {uid: entry.view.index for uid, entry in cache.entries[PODS].items()} == {"old": 3, "other": 1}

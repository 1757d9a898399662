"""The models, the accelerator table, and the files that are generated from them."""

import json
from pathlib import Path

import pytest

from reslice_operator.api.accelerators import shape_of
from reslice_operator.api.control import Control
from reslice_operator.api.crd import spec_schema, status_schema
from reslice_operator.api.epoch import Idle, Saving, Training
from reslice_operator.api.generate import generated_files
from reslice_operator.api.health import HealthNotes
from reslice_operator.api.spec import REVISED
from reslice_operator.api.status import Status
from reslice_operator.api.wording import size_and_rate
from reslice_operator.backends.local.directory import JobDirectory
from tests.support.manifests import spec

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", generated_files())
def test_the_generated_files_have_not_drifted(name):
    assert (ROOT / name).read_text(encoding="utf-8") == generated_files()[name], "run `make generate`"


def test_every_field_has_a_description():
    def undescribed(schema, path):
        for name, field in schema.get("items", schema).get("properties", {}).items():
            yield from [f"{path}.{name}"] * (not field.get("description"))
            yield from undescribed(field, f"{path}.{name}")

    assert [*undescribed(spec_schema(), "spec"), *undescribed(status_schema(), "status")] == []


@pytest.mark.parametrize(
    ("name", "label", "topology", "hosts", "chips"),
    [
        ("v4-32", "tpu-v4-podslice", "2x2x4", 4, 4),
        ("v4-6144", "tpu-v4-podslice", "12x16x16", 768, 4),
        ("v5e-1", "tpu-v5-lite-podslice", "1x1", 1, 1),
        ("v5e-32", "tpu-v5-lite-podslice", "4x8", 8, 4),
        ("v5litepod-32", "tpu-v5-lite-podslice", "4x8", 8, 4),
        ("v5p-8", "tpu-v5p-slice", "2x2x1", 1, 4),
        ("v5p-128", "tpu-v5p-slice", "4x4x4", 16, 4),
        ("v5p-512", "tpu-v5p-slice", "4x8x8", 64, 4),
        ("v5p-4x4x16", "tpu-v5p-slice", "4x4x16", 64, 4),
        ("v6e-256", "tpu-v6e-slice", "16x16", 64, 4),
        ("tpu7x-256", "tpu7x", "4x4x8", 32, 4),
    ],
)
def test_a_tpus_name_gives_its_selectors_and_hosts(name, label, topology, hosts, chips):
    shape = shape_of(name)
    assert shape.selectors == {
        "cloud.google.com/gke-tpu-accelerator": label,
        "cloud.google.com/gke-tpu-topology": topology,
    }
    assert (shape.hosts, shape.chips_per_host, shape.resource) == (hosts, chips, "google.com/tpu")


def test_the_eight_chip_shape_is_two_hosts_unless_one_is_asked_for():
    one = shape_of("v6e-8", hosts=1)
    assert (shape_of("v6e-8").hosts, one.hosts, one.chips_per_host, one.pathways_type) == (
        2,
        1,
        8,
        "tpuv6e1t",
    )
    assert one.exclusive_topology is None, "a single-host pool holds many slices"


def test_a_status_as_first_released_is_read_whole():
    stored = json.loads((Path(__file__).parent / "status-v1.json").read_text())
    status, old = Status.from_json(stored), stored["control"]
    written = status.to_json()
    assert written | {"control": old} == Status().to_json() | stored
    assert Status.from_json(written) == status
    epoch = {"state": "Starting"} | {name: old[name] for name in ("members", "handover", "resize")}
    assert written["control"] == Control(size=3, serial=8).to_json() | {"epoch": epoch, "failures": old["strikes"]}


def test_every_note_of_version_1_is_carried_over_but_for_those_that_are_no_longer_kept():
    time, limit = "2027-01-15T08:00:00Z", {"sizes": [2, 4], "reason": "a leaf"}
    revision = {"digest": "d", "directory": "/c", "epoch": 3, "onTrial": True, "rewinding": False}
    drain = {"warned": ["a"], "removed": [], "silentBefore": [1]}
    same = {"size": 2, "serial": 5, "revision": revision, "drain": drain, "saveError": "full", "lastCrash": "boom"}
    same |= {"crashedAt": time, "notices": ["abc"]}
    fit = {"divides": 8, "sharded": True, "sizeLimits": [limit], "tooFew": 1, "crowded": True}
    health = {"nonfiniteSize": 2, "toleratedLeaves": [4], "asked": ["hang/2"]}
    old = {"version": 1, "members": ["a"], "resumed": True, "saving": True, "unsaved": True, "health": health}
    old |= {"head": {"jobSet": "h", "workers": 3, "uid": "u"}, "nonfiniteStep": 9, "ceiling": 7, "rollbackEpoch": 4}
    old |= {"bookedEpoch": 3, "booked": {"productive": 1.5}, "stale": True, "confirmsFinish": True}
    assert Control.from_json(old | same | fit).to_json() == Control().to_json() | same | {
        "version": 2,
        "epoch": {"state": "Saving", "members": ["a"], "handover": [], "hasStepped": True},
        "fit": fit | {"needsCopy": False},
        "controller": {"name": "h", "workers": 3, "uid": "u"},
        "failures": [],
        "health": HealthNotes(asked=("hang/2",)).to_json(),
        "nonfinite": {"step": 9, "size": 2, "noticed": 0},
        "rollback": {"epoch": 4, "ceiling": 7},
        "booked": Control().booked.to_json() | {"epoch": 3, "seconds": {"productive": 1.5}},
    }


@pytest.mark.parametrize(
    ("old", "epoch"),
    [
        ({"members": [], "handover": ["a"]}, Idle(handover=("a",))),
        ({"members": ["a"], "resumed": True, "unsaved": True}, Training(members=("a",))),
        ({"members": ["a"], "saving": True, "unsaved": True}, Saving(members=("a",))),
    ],
)
def test_an_epoch_of_version_1_opens_in_its_state_also_in_a_launch_directory(old, epoch, tmp_path):
    stored = json.loads((Path(__file__).parent / "status-v1.json").read_text())
    stored["resizes"][0]["cause"] = "StaleProgram"
    directory = JobDirectory(tmp_path)
    directory.create()
    directory.write(directory.status_file, stored | {"control": {"version": 1} | old})
    assert directory.status().control.epoch == epoch


@pytest.mark.parametrize(
    ("gigabytes", "shown"), [(0, "0 B"), (1.052e-6, "1.05 kB"), (0.9996, "1 GB"), (37.25, "37.2 GB"), (4e3, "4 TB")]
)
def test_a_copys_size_is_shown_in_a_unit_that_suits_it(gigabytes, shown):
    assert size_and_rate(gigabytes, 0.002) == f"{shown} at 2 MB/s"


@pytest.mark.parametrize(("snapshot", "digest"), [({}, "65b5b40ee475f9da"), ({"copies": 1}, "b7f4372f5683a832")])
def test_a_job_that_was_stored_with_the_first_defaults_keeps_its_digest_and_is_not_restarted(snapshot, digest):
    written = {"checkpoint": {"directory": "/c", "everySteps": 1000, "keep": 3}, "pathways": {"version": "latest"}}
    assert spec(**written, snapshot=snapshot | {"everySteps": 10}).digest(*REVISED) == digest
    assert spec(**written, snapshot=snapshot).digest(*REVISED) != digest, "all hosts must have one interval"

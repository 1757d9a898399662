"""`make soak`: seeded random faults at a replicated and a sharded job on each runtime. No result may change."""

import argparse
import collections
import dataclasses
import itertools
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

os.environ |= {"JAX_PLATFORMS": "cpu", "KUBECONFIG": os.devnull}

from reslice_cli.simulation import failures, traces
from reslice_operator.backends.kubernetes.client import JOBS, JOBSETS, NODES, PODS
from reslice_sandbox import SandboxError
from reslice_sandbox.faults import process_id, set_power, signal_pod
from reslice_sandbox.sandbox import Sandbox
from tests.support.sandbox_trial import SandboxTrial
from tests.support.trial import protection

TRACE = Path(__file__).parents[2] / "shared" / "data" / "traces" / "bamboo-p3.csv"
TRACE_SPEEDUP = 1000
SLICES, SNAPSHOT_EVERY, CHECKPOINT_EVERY = 3, 5, 20
MOMENTS = ("step", "snapshot", "save", "compile", "restore", "growth")
SHARDED_MOMENTS = (*MOMENTS, "backup", "fetch")


def running_slices(job):
    return [pods[0] for record in job.status().slices if record.healthy and (pods := job.running_pods(record.name))]


def is_dropped(job, pod):
    """On Pathways, nothing says which Job a frozen slice is, so any may be marked Unresponsive."""
    owners, records = pod["metadata"]["labels"].values(), job.status().slices
    unresponsive = any(record.state == "Unresponsive" for record in records)
    return unresponsive or not any(record.healthy and record.name in owners for record in records)


# Each fault strikes, and may return what ends it once the job has reacted.


def sigkill(job, pods):
    signal_pod(pods[0])


def several_slices(job, pods):
    for pod in pods[:2]:
        signal_pod(pod)


def every_slice(job, pods):
    for pod in pods:
        signal_pod(pod)


def eviction(job, pods):
    name = pods[0]["metadata"]["name"]
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    job.sandbox.request("POST", f"{PODS.path('default', name)}/eviction", body)


def sigstop(job, pods):
    signal_pod(pods[0], signal.SIGSTOP)
    return lambda: signal_pod(pods[0], signal.SIGCONT)


def node_loss(job, pods):
    set_power(job.sandbox, pods[0]["spec"]["nodeName"], on=False)
    return lambda: set_power(job.sandbox, pods[0]["spec"]["nodeName"], on=True)


def operator_kill(job, pods):
    signal_pod(job.sandbox.await_operators()[0])
    signal_pod(pods[0])  # A loss that it must find when it is back.


FAULTS = (sigkill, sigstop, eviction, node_loss, several_slices, every_slice, operator_kill)


def await_protection(job):
    job.until(lambda status: protection(status).status == "True", "the state to be protected")


def reach(job, moment, draw):
    """Brings the job to that moment and holds it there. Returns the point at which it is held."""
    if moment == "step":
        time.sleep(draw.uniform(0, 0.3))  # Not a wait: it moves the fault about within the interval.
        return None
    point = "restore" if moment == "growth" else moment
    if moment == "growth":
        job.cordon()
        job.resize(lambda: job.kill(draw.randrange(SLICES)))
        await_protection(job)
        job.hold(point)
        job.cordon(False)
    else:
        job.hold(point)
    if moment in ("compile", "restore", "fetch"):  # These need a resize to be under way.
        job.kill(draw.randrange(SLICES))
        job.until(lambda status: status.phase == "Resizing")
    job.await_held(point)
    if moment == "compile":
        await_protection(job)
    return point


def strike(job, fault, moment, draw):
    await_protection(job)
    point = reach(job, moment, draw)
    pods = running_slices(job)
    draw.shuffle(pods)
    before = job.status().resize_count
    end = fault(job, pods)
    if point:
        job.let_go(point)
    if end:
        job.until(lambda _: is_dropped(job, pods[0]), "the slice to be dropped")
        end()
    job.until(lambda status: status.resize_count > before, "a resize")


def may_take_every_copy(fault, moment, *, sharded):
    """Reaching some moments costs a slice. Two are then left, and in a restore they have no new backups yet."""
    if sharded:
        return fault in (every_slice, several_slices) or (fault is not eviction and moment in ("restore", "fetch"))
    return fault is every_slice or (fault is several_slices and moment in ("compile", "restore", "growth"))


def must_be_rescued(fault, moment, *, sharded):
    """One slice fails outside a resize."""
    return not sharded and fault not in (several_slices, every_slice) and moment in ("step", "snapshot", "save")


def assert_cheap(resize, *, may_use_checkpoint, must_rescue):
    """Without a rescue, one interval may be lost, and the copy in flight."""
    assert not (must_rescue and resize.steps_lost), f"the live state should have been rescued: {resize}"
    if resize.restored_from == "checkpoint":
        assert may_use_checkpoint, f"a snapshot should have survived: {resize}"
        assert resize.steps_lost <= 2 * CHECKPOINT_EVERY, resize
    else:
        assert resize.steps_lost <= {"Growth": 0, "SliceWarned": 0, "SliceSlow": 0}.get(
            resize.cause, 2 * SNAPSHOT_EVERY
        ), resize


def slow_host(job, host, _position):
    event, steps = job.slow_down(host)
    assert steps <= 30, f"it took {steps} steps to name a slow host"
    job.until(lambda status: not status.control.health.slow, "the slow slice to recover or go")
    return event


def hung_host(job, host, _position):
    job.edit({"maxRestarts": job.status().restarts + 1})
    job.hang(host)
    return job.status().control.last_crash.partition("The odd one out is")[2]


def flipped_bit(job, _host, position):
    return job.flip_bit(position).detail


def bad_hosts(runtime, count):
    """Pathways compares replicas too, but can name no host."""
    return [slow_host, hung_host, flipped_bit] * -(-count // 25) if runtime == "MultiController" else [flipped_bit]


def spoil(job, fault, draw):
    await_protection(job)
    position = draw.randrange(SLICES)
    host = job.hosts(position)[0]
    verdict, status = fault(job, host, position), job.status()
    if not status.control.controller:
        assert job.host_name(host) in verdict, f"{job.host_name(host)} was not named: {verdict}"


def assert_no_false_verdict(job, faults):
    assert len(job.events("SliceSlow")) == faults.count(slow_host), job.events("SliceSlow")
    assert len(job.events("SliceCorrupt")) == faults.count(flipped_bit), job.events("SliceCorrupt")
    assert job.status().restarts == faults.count(hung_host), job.events("Restarting")
    assert not job.events("ReplicasDiffer")


def replay_trace(job, most):
    """Spot reclaims, faster than life, with no pause for the job to recover. Returns how many there were."""
    trace = dataclasses.replace(traces.read(str(TRACE), None, 0), interchangeable=False)  # No other node steps in.
    outages = failures.grouped(trace, 2, SLICES, None).outages
    chosen = sorted((start, end, seat) for seat, own in enumerate(outages) for start, end in own if start)[:most]
    changes = sorted((at, up, seat) for start, end, seat in chosen for up, at in enumerate((start, end)))
    assert len(chosen) == most, "the trace has too few reclaims"
    nodes, began = sorted(job.nodes()), time.monotonic() - changes[0][0] / TRACE_SPEEDUP
    for at, up, seat in changes:
        time.sleep(max(0, began + at / TRACE_SPEEDUP - time.monotonic()))
        job.sandbox.request("PATCH", NODES.path(name=nodes[seat]), {"spec": {"unschedulable": not up}})
        for pod in job.pods() if not up else ():
            if pod["spec"].get("nodeName") == nodes[seat]:
                try:
                    signal_pod(pod)
                except (SandboxError, KeyError):
                    continue  # It had not started yet.
    return len(chosen)


def usage(job):
    """Of the processes that outlive resizes: the operator, and the agents or the Pathways head."""
    keepers = [job.head()] if job.manifest["spec"]["runtime"] == "Pathways" else running_slices(job)
    sample = {}
    for name, pods in (("operator", job.sandbox.await_operators()), ("workload", keepers)):
        processes = [psutil.Process(process_id(pod)) for pod in pods]
        sample[f"{name} MB"] = max(process.memory_info().rss for process in processes) >> 20
        sample[f"{name} descriptors"] = max(process.num_fds() for process in processes)
        sample[f"{name} threads"] = max(process.num_threads() for process in processes)
    listed = [job.sandbox.request("GET", resource.path("default"))["items"] for resource in (JOBSETS, JOBS, PODS)]
    return sample | {"objects": sum(map(len, listed))}


def usage_at_rest(job):
    """The least of several readings: one that falls inside a save sees the dozen descriptors that Orbax has open."""
    readings = []
    for _ in range(3):
        job.training(SLICES)
        readings.append(usage(job))
    return {name: min(reading[name] for reading in readings) for name in readings[0]}


def assert_levels_off(samples):
    third = max(1, len(samples) // 3)
    for name in samples[0]:
        series = [sample[name] for sample in samples]
        early, late = statistics.median_high(series[:-third]), statistics.median_high(series[-third:])
        print(f"  {name}: {early} in the first two thirds, {late} in the last, at most {max(series)}")
        assert late <= 1.15 * early + 6, f"{name} keeps growing: {series}"


def soak(runtime, count, seed, directory, *, sharded):
    name = f"{runtime}, sharded," if sharded else runtime
    draw, sandbox = random.Random(f"{seed}/{runtime}"), Sandbox.up(directory / "sandbox", slices=0)
    try:
        job = SandboxTrial(
            sandbox,
            directory,
            runtime=runtime,
            slices=(2, SLICES),
            options={"exact": True, "pad": True, "batch": 22, "sharding": "everywhere" if sharded else None},
            snapshot={"everySteps": SNAPSHOT_EVERY},
            checkpoint={"everySteps": CHECKPOINT_EVERY},
            timeouts={"heartbeatSeconds": 4},
            health={"slowSlices": "Evict"},
            maxRestarts=0,  # Only a hang may be charged as a restart.
        )
        job.until(lambda status: status.checkpoint, "the first checkpoint")
        done, samples, resizes = 0, [], {}
        if TRACE.exists():
            done = replay_trace(job, max(1, count // 10))
            print(f"{name} {done}/{count}: reclaims from {TRACE.name}", flush=True)
        else:
            print(f"{TRACE.name} is not here, so all faults are random")
        pairs = [(fault, moment) for fault in FAULTS for moment in (SHARDED_MOMENTS if sharded else MOMENTS)]
        schedule = [pair for _ in range(count // len(pairs) + 1) for pair in draw.sample(pairs, len(pairs))]

        def check_new_resizes(*, may_use_checkpoint, must_rescue=False):
            for resize in job.training(SLICES).resizes:
                if resizes.setdefault(resize.epoch, resize) is resize:
                    assert_cheap(resize, may_use_checkpoint=may_use_checkpoint, must_rescue=must_rescue)

        check_new_resizes(may_use_checkpoint=True)  # The trace's reclaims come in bursts.
        for number, (fault, moment) in enumerate(schedule[: count - done], done + 1):
            print(f"{name} {number}/{count}: {fault.__name__} during {moment}", flush=True)
            strike(job, fault, moment, draw)
            check_new_resizes(
                may_use_checkpoint=may_take_every_copy(fault, moment, sharded=sharded),
                must_rescue=must_be_rescued(fault, moment, sharded=sharded),
            )
            samples.append(usage_at_rest(job))
        for fault in bad_hosts(runtime, count):
            print(f"{name} and a {fault.__name__}", flush=True)
            spoil(job, fault, draw)
            check_new_resizes(may_use_checkpoint=False)
        status = job.finish()
        assert_no_false_verdict(job, bad_hosts(runtime, count))
        job.assert_same_experiment()
        assert_levels_off(samples)
        sources = dict(collections.Counter(resize.restored_from for resize in resizes.values()))
        print(
            f"{name} has survived {count} of {count} faults; {status.step} steps, bit for bit with exact=True;"
            f" restored from {sources}, {sum(bool(resize.rescued) for resize in resizes.values())} times by a rescue"
        )
    finally:
        sandbox.down()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="for each job")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runtime", choices=["MultiController", "Pathways"], action="append")
    parser.add_argument("--state", choices=["replicated", "sharded"], action="append")
    arguments = parser.parse_args()
    if arguments.faults < 4:
        parser.error("--faults must be at least 4")
    runtimes, states = (
        arguments.runtime or ["MultiController", "Pathways"],
        arguments.state or ["replicated", "sharded"],
    )
    for runtime, state in itertools.product(runtimes, states):
        with tempfile.TemporaryDirectory(prefix="reslice-soak-") as directory:
            soak(runtime, arguments.faults, arguments.seed, Path(directory), sharded=state == "sharded")


if __name__ == "__main__":
    sys.exit(main())

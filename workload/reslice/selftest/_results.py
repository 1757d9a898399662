"""The checks, with what to do when one fails."""

from typing import Literal

from reslice.protocol import Message

REMEDIES = {
    "devices": "Install jax[tpu] or jax[cuda12] in the image, and give the container its accelerators. On GKE, GPUs"
    " need /usr/local/nvidia/lib64 on LD_LIBRARY_PATH.",
    "snapshot": "Give the container more memory, or lower --megabytes. If the copy differs, do not train on this host.",
    "rescue": "Set spec.snapshot.rescue to Never and lower snapshot.everySteps: a crash will cost the steps since the"
    " last snapshot.",
    "handover": "A resize on MultiController will stall on such a host. Check the driver, and that no other process"
    " holds the devices. On TPUs, consider runtime: Pathways.",
    "restore": "The state does not come back as it was saved. Do not train on this host.",
    "executable": "A resize will compile again. Set JAX_COMPILATION_CACHE_DIR to a directory that all hosts share.",
    "determinism": "Training works, but accumulate(exact=True) will not repeat bit for bit. On GPUs, add"
    " --xla_gpu_deterministic_ops=true to XLA_FLAGS.",
    "checkpoint": "Let the pod's ServiceAccount create, list, read and delete in that directory, and mount it if it is"
    " a path.",
}


class Result(Message):
    check: str
    verdict: Literal["pass", "fail", "skip"]
    detail: str
    seconds: float | None = None
    remedy: str | None = None


def failure(check: str, detail: str) -> Result:
    return Result(check=check, verdict="fail", detail=detail, remedy=REMEDIES[check])


class Findings(Message):
    """What the first trainer leaves for its successor to compare with."""

    state_digest: str = ""
    next_digest: str = ""
    """Of the state a few steps later."""

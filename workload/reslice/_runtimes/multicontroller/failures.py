"""Tells failures of the platform from errors in the script. Only the operator decides whether a member was lost."""

import re

import jax

from reslice._runtimes.multicontroller.peers.connection import PeerError

_COLLECTIVE = re.compile(r"Gloo|gloo/|\bNCCL\b|\bnccl[A-Z]|(?i:megascale)|CoordinationService|coordination service")
_UNREACHABLE = re.compile(r"(UNAVAILABLE|ABORTED|DATA_LOSS|DEADLINE_EXCEEDED):")
_DEVICE = re.compile(r"CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE|uncorrectable (ECC|NVLink) error")
_NOT_INSTALLED = re.compile(r"Failed to open libtpu|not in the list of known backends|Unknown backend")


class StartFailure(Exception):
    """JAX's backend did not start, or the ranks did not find each other. A new process may succeed."""


class ExecutableFailure(RuntimeError):
    """A stored executable loaded but did not run. The script is not at fault unless a new one fails too."""


def is_missing_backend(error: BaseException) -> bool:
    """Whether the image lacks the accelerator's plugin, which no retry and no other host would fix."""
    return bool(_NOT_INSTALLED.search(str(error)))


def is_link_failure(error: BaseException) -> bool:
    collective = isinstance(error, RuntimeError | ValueError) and _COLLECTIVE.search(str(error))
    unreachable = isinstance(error, jax.errors.JaxRuntimeError) and _UNREACHABLE.match(str(error))
    return isinstance(error, PeerError) or bool(collective or unreachable)


def is_device_failure(error: BaseException) -> bool:
    return isinstance(error, RuntimeError | ValueError) and bool(_DEVICE.search(str(error)))

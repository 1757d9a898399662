"""How a process learns that it is an agent's child, and which epoch it is to train in."""

import os

from reslice.protocol import Address, Directive, Message

DESCRIPTORS = "RESLICE_AGENT_DESCRIPTORS"
"""The variable that lists a child's file descriptors: its socket to the agent, then the snapshot slots."""
READY = b"ready\n"
"""What a standby sends to its agent once its imports are done."""
RESCUE = b"rescue\n"
"""What an agent sends to its trainer when the epoch has broken off."""


class Assignment(Message):
    """The agent's message that turns a standby into the trainer of an epoch."""

    directive: Directive
    agent: Address
    attempt: int = 0
    """How many times the trainers of this epoch have failed to start JAX."""
    rescued_step: int | None = None


def is_child() -> bool:
    return DESCRIPTORS in os.environ

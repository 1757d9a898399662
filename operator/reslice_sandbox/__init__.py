"""A local cluster: the real Kubernetes control plane, with stand-ins for the kubelet and the JobSet controller."""

from pathlib import Path


class SandboxError(Exception):
    """The sandbox cannot do what was asked. The message is for the user."""


def bundled(relative: str) -> Path:
    """A file of the repository that also ships in the wheel."""
    package = Path(__file__).parent
    packaged = package / "bundled" / relative
    return packaged if packaged.exists() else package.parents[1] / relative

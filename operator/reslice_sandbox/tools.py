"""Installs etcd, the Kubernetes servers, kubectl and Helm from conda-forge, once, into the user's cache."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from reslice_sandbox import SandboxError

PACKAGES = ("etcd=3.4.16", "kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "kubernetes-helm=4.2.0")
_PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "helm")
_DONE = "complete"


def require_supported_platform() -> None:
    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise SandboxError(
            f"the sandbox needs Linux on x86_64 or aarch64, and this is {platform.system()} on"
            f" {platform.machine()}. Run it in a Linux VM or container, or under WSL 2."
        )


def _prefix() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "reslice" / f"tools-{hashlib.sha256(repr(PACKAGES).encode()).hexdigest()[:8]}"


def are_installed() -> bool:
    prefix = _prefix()
    return (prefix / _DONE).exists() and all((prefix / "bin" / name).exists() for name in _PROGRAMS)


def install() -> Path:
    """Returns the directory of the programs."""
    require_supported_platform()
    import fcntl  # Not on Windows, which should get the message above.

    prefix = _prefix()
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with (prefix.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not are_installed():
            shutil.rmtree(prefix, ignore_errors=True)
            # rattler can crash as the interpreter exits, so it gets a process of its own and we check files.
            result = subprocess.run([sys.executable, "-m", __name__, prefix], capture_output=True, text=True)
            if not are_installed():
                cause = result.stderr.strip() or f"exit code {result.returncode}"
                raise SandboxError(
                    f"cannot download the Kubernetes control plane from conda-forge: {cause}\n"
                    "Check the network and any proxy, or set RESLICE_CONDA_CHANNEL to a mirror, and try again."
                )
    return prefix / "bin"


async def download(prefix: Path, packages: Sequence[str]) -> None:
    import rattler

    channel = os.environ.get("RESLICE_CONDA_CHANNEL", "conda-forge")
    records = await rattler.solve([channel], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=prefix, show_progress=False)
    (prefix / _DONE).touch()


if __name__ == "__main__":
    import asyncio  # Imported late, because every `reslice` command imports this module.

    try:
        asyncio.run(download(Path(sys.argv[1]), PACKAGES))
    except Exception as error:
        sys.exit(str(error))

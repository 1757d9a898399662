"""Runs a command in private namespaces where a kubelet can change nothing of the host, and removes what it leaves."""

import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from reslice_sandbox.sandbox import wait_for

CGROUPS = Path("/sys/fs/cgroup")
_NAMESPACES = "--mount", "--net", "--pid", "--cgroup", "--uts", "--ipc", "--kill-child", "--mount-proc"
# A kubelet would set these for the whole machine. It is shown files that have its values already.
_KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}


def _hierarchies():
    """Each cgroup hierarchy's mount point, with its mount options and this process's place in it."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        mount = CGROUPS / (controllers.removeprefix("name=") or "unified")
        if mount.is_dir():
            yield mount, controllers, mount / path.lstrip("/")


def _mount(*arguments):
    subprocess.run(["mount", "--no-mtab", *map(str, arguments)], check=True)


def _inside(scratch, command):
    for name in ("/var/lib", "/var/log", "/run"):
        _mount("--bind", tempfile.mkdtemp(dir=scratch), name)
    hierarchies = list(_hierarchies())
    _mount("-t", "sysfs", "-o", "ro", "sysfs", "/sys")
    _mount("-t", "tmpfs", "cgroups", CGROUPS)
    for mount, controllers, _ in hierarchies:
        mount.mkdir()
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        _mount(*(("-t", "cgroup", "-o", options) if controllers else ("-t", "cgroup2")), "cgroup", mount)
    _mount("--bind", "/proc/sys/net", "/proc/sys/net")  # These belong to the network namespace, so they stay writable.
    _mount("--rbind", "/proc/sys", "/proc/sys")
    _mount("-o", "remount,bind,ro", "/proc/sys")
    for name, value in _KERNEL_SETTINGS.items():
        (shown := scratch / name.replace("/", ".")).write_text(f"{value}\n")
        _mount("--bind", shown, f"/proc/sys/{name}")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # As PID 1, the shell reaps the orphans of containerd.
    os.execvpe("sh", ["sh", "-c", '"$@"; exit $?', "sh", *command], os.environ | {"TMPDIR": str(scratch)})


def _remove(cgroup):
    try:
        for directory, _, _ in os.walk(cgroup, topdown=False):
            Path(directory).rmdir()
    except OSError:  # Its last processes are still ending.
        return False
    return True


def _outside(command):
    if os.geteuid() or not (CGROUPS / "memory").is_dir():
        sys.exit("these tests need root, and cgroup v1")
    own = [place / f"reslice-{secrets.token_hex(4)}" for _, _, place in _hierarchies()]

    def enter_cgroups():
        for cgroup in own:
            (cgroup / "cgroup.procs").write_text("0")

    try:
        for cgroup in own:
            cgroup.mkdir()
            for name in ("cpuset.cpus", "cpuset.mems"):  # A new cpuset is empty.
                if (cgroup / name).exists():
                    (cgroup / name).write_text((cgroup.parent / name).read_text())
        with tempfile.TemporaryDirectory(prefix="reslice-") as scratch:
            inside = [sys.executable, "-m", __spec__.name, f"--inside={scratch}", *command]
            return subprocess.run(["unshare", *_NAMESPACES, *inside], preexec_fn=enter_cgroups).returncode
    finally:
        wait_for(lambda: all(list(map(_remove, own))), "the cgroups to empty")


if __name__ == "__main__":
    if sys.argv[1].startswith("--inside="):
        _inside(Path(sys.argv[1].partition("=")[2]), sys.argv[2:])
    sys.exit(_outside(sys.argv[1:]))

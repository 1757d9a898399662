"""Builds both Dockerfiles with buildah. Run it in a mount namespace of its own.

No image is pulled. Their bases are made here, as the official ones are, from a minimal Debian and a Python.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "containers"
IMAGES = BUILD / "images"
PATH = f"{BUILD}/tools/bin:{BUILD}/usr/bin:{BUILD}/usr/sbin:{os.environ['PATH']}"
OPERATOR, EXAMPLE, PAUSE = (f"localhost/{name}:test" for name in ("operator", "example", "pause"))
_DOCKERFILES = {OPERATOR: "Dockerfile", EXAMPLE: "workload/examples/nnx/Dockerfile"}


def run(*command, **env):
    subprocess.run(list(map(str, command)), env=os.environ | {"PATH": PATH} | env, check=True, cwd=ROOT)


def _debian():
    if not (kept := BUILD / "debian").exists():
        shutil.rmtree(partial := BUILD / "debian.partial", ignore_errors=True)
        run("debootstrap", "--variant=minbase", "bookworm", partial, DEBOOTSTRAP_DIR=f"{BUILD}/usr/share/debootstrap")
        shutil.rmtree(partial / "var/cache/apt")
        partial.rename(kept)
    return kept


def _python(version):
    if not (prefix := BUILD / f"python{version}").joinpath("complete").exists():
        run(sys.executable, "-m", "tests.support.conda", prefix, f"python={version}")
    return prefix


def _base_recipe(version):
    """pip gets this machine's index and certificate, if it has any."""
    lines = ["FROM scratch", "COPY debian /"]
    if version is None:
        return [*lines, 'CMD ["sleep", "infinity"]']
    lines += [f"COPY {_python(version).name} /usr/local", "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]
    lines.append("RUN rm -rf /usr/local/lib/python*/site-packages/pip* && python -m ensurepip --default-pip")
    if certificate := os.environ.get("PIP_CERT"):
        shutil.copy(certificate, BUILD / "pip.crt")
        lines += ["COPY pip.crt /etc/pip.crt", "ENV PIP_CERT=/etc/pip.crt"]
    return lines + [f"ENV PIP_INDEX_URL={url}" for url in [os.environ.get("PIP_INDEX_URL")] if url]


def build(scratch):
    for directory in ("/var/lib", "/var/tmp", "/var/cache"):  # buildah keeps caches there.
        run("mount", "--bind", tempfile.mkdtemp(dir=scratch), directory)
    (policy := scratch / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    (scratch / "containers.conf").write_text(f'[engine]\nhelper_binaries_dir = ["{BUILD}/usr/lib/podman"]')
    os.environ["CONTAINERS_CONF"] = str(scratch / "containers.conf")
    buildah = "buildah", f"--root={scratch}/storage", f"--runroot={scratch}/run", "--storage-driver=overlay"
    trust = f"--signature-policy={policy}"

    own = {"nproc": resource.RLIMIT_NPROC, "nofile": resource.RLIMIT_NOFILE}  # buildah would raise them.
    limits = [f"--ulimit={name}={resource.getrlimit(limit)[1]}" for name, limit in own.items()]

    def make(name, dockerfile, context):
        options = "--isolation=chroot", "--pull=never", "--format=docker", trust, *limits
        run(*buildah, "build", *options, f"--file={dockerfile}", f"--tag={name}", context)

    for name, version in ((PAUSE, None), *((f"docker.io/library/python:{v}-slim", v) for v in ("3.11", "3.12"))):
        (scratch / "Dockerfile").write_text("\n".join(_base_recipe(version)))
        make(name, scratch / "Dockerfile", BUILD)
    for name, dockerfile in _DOCKERFILES.items():
        make(name, dockerfile, ROOT)
    (made := scratch / "images").mkdir()
    for number, name in enumerate((PAUSE, *_DOCKERFILES)):
        run(*buildah, "push", "--quiet", trust, name, f"docker-archive:{made}/{number}.tar:{name}")
    shutil.rmtree(IMAGES, ignore_errors=True)
    made.rename(IMAGES)


if __name__ == "__main__":
    _debian()
    with tempfile.TemporaryDirectory(dir=BUILD.parent) as name:
        try:
            build(Path(name))
        finally:
            subprocess.run(["umount", "--quiet", "/var/lib", "/var/tmp", "/var/cache", f"{name}/storage/overlay"])

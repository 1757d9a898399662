"""Whether a checkpoint directory that is a path will be writable, shared by all pods, and there after they end."""

import posixpath
from collections.abc import Iterator
from pathlib import PurePosixPath

from reslice_cli.documents import Mapping
from reslice_cli.pitfalls.template import Finding, Template, inside, items

_ADVICE = "use a gs:// directory, or a writable volume that all pods share"
_UNSUITABLE = {
    "emptyDir": "an emptyDir, which is deleted with its pod",
    "ephemeral": "an ephemeral volume, which is deleted with its pod",
    "hostPath": "a hostPath, which stays behind on its node unless every node mounts one file system there",
    **dict.fromkeys(("configMap", "downwardAPI", "image", "projected", "secret"), "read-only"),
}


def check(template: Template) -> Iterator[Finding]:
    checkpoint = template.spec.checkpoint
    if checkpoint is None or checkpoint.directory.startswith("gs://"):
        return
    directory, trainer = checkpoint.directory, template.trainer
    subject = f"the checkpoint directory {directory}"
    if mount := _mount_of(directory, trainer):
        if drawback := _drawback(mount, template.pod):
            yield mount.line, f"{subject} is on {mount.get('name')!r}, and that is {drawback}; {_ADVICE}"
    elif others := [each.get("name") for each in template.containers if _mount_of(directory, each)]:
        yield trainer.line, f"{subject} is mounted in {others[0]!r}, but not in the trainer, {trainer['name']!r}"
    else:
        yield trainer.line, f"{subject} is on no volume, so its checkpoints are deleted with the pod; {_ADVICE}"


def _mount_of(directory: str, container: Mapping) -> Mapping | None:
    """The innermost mount that holds the directory."""
    path = _absolute(directory)
    mounts = {_absolute(m["mountPath"]): m for m in items(container, "volumeMounts") if m.get("mountPath")}
    return next((mounts[place] for place in (path, *path.parents) if place in mounts), None)


def _absolute(path: object) -> PurePosixPath:
    return PurePosixPath(posixpath.normpath("/" + str(path).lstrip("/")))


def _drawback(mount: Mapping, pod: Mapping) -> str | None:
    if mount.get("readOnly"):
        return "read-only"
    volume = next((each for each in items(pod, "volumes") if each.get("name") == mount.get("name")), None)
    if volume is None:
        return None  # The check in names.py reports a missing volume.
    # Kubernetes takes a volume with no source for an emptyDir.
    source = next((key for key in volume if key != "name" and volume[key] is not None), "emptyDir")
    return "read-only" if inside(volume, source).get("readOnly") else _UNSUITABLE.get(source)

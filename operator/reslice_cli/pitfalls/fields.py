"""Fields of a pod that are misspelt, have the wrong type, or do not suit a job whose pods come and go."""

from collections.abc import Iterator

from reslice_cli.pitfalls.template import Finding, Template
from reslice_cli.problems import suggestion
from reslice_operator.plan.runtimes import policy_of

_LISTS = (
    "args",
    "command",
    "env",
    "envFrom",
    "imagePullSecrets",
    "initContainers",
    "ports",
    "resourceClaims",
    "tolerations",
    "volumeMounts",
    "volumes",
)
_MAPPINGS = ("affinity", "nodeSelector", "resources", "securityContext")
_COMMON_FIELDS = [
    *_LISTS,
    *_MAPPINGS,
    "activeDeadlineSeconds",
    "automountServiceAccountToken",
    "containers",
    "ephemeralContainers",
    "hostAliases",
    "hostIPC",
    "hostNetwork",
    "hostPID",
    "hostUsers",
    "hostname",
    "hostnameOverride",
    "image",
    "imagePullPolicy",
    "name",
    "nodeName",
    "preemptionPolicy",
    "priority",
    "priorityClassName",
    "runtimeClassName",
    "schedulerName",
    "serviceAccount",
    "serviceAccountName",
    "terminationGracePeriodSeconds",
    "terminationMessagePath",
    "terminationMessagePolicy",
    "volumeDevices",
    "workingDir",
]


def errors(template: Template) -> Iterator[Finding]:
    pod = template.pod
    for place in (pod, *template.containers):
        for key in place:
            if key in _LISTS and not isinstance(place[key], list | None):
                yield place.lines[key], f"{key!r} must be a list; begin each item with a dash"
            elif key in _MAPPINGS and place[key] and not isinstance(place[key], dict):
                yield place.lines[key], f"{key!r} must be a mapping"
    if policy_of(template.spec).wraps_command and not template.trainer.get("command"):
        yield (
            template.trainer.line,
            "a Program needs the trainer's `command`, because an agent takes the entry point's place",
        )
    if pod.get(key := "activeDeadlineSeconds"):
        yield (
            pod.lines[key],
            f"{key} fails each pod after that time, however well it trains; use spec.timeouts for hangs",
        )


def warnings(template: Template) -> Iterator[Finding]:
    pod = template.pod
    for place in (pod, *template.containers):
        for key in place:
            if key not in _COMMON_FIELDS and (hint := suggestion(key, _COMMON_FIELDS, cutoff=0.8)):
                yield place.lines[key], f"{key!r} may be misspelt{hint}"
    if pod.get(key := "nodeName"):
        yield (
            pod.lines[key],
            f"{key} puts every pod on one node, so none can move when that node is lost; use nodeSelector",
        )

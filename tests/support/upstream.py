"""Runs the real JobSet and Kueue controllers on a sandbox. `make test-upstream` installs them with Go."""

import json
import os
import subprocess
from pathlib import Path

import yaml

from reslice_sandbox import SandboxError, credentials
from reslice_sandbox.processes import MARKER, free_port, tied_to_parent
from reslice_sandbox.sandbox import wait_for

PROGRAMS = Path(__file__).parents[2] / "build" / "upstream"
_running = []


def _go(*arguments):
    return subprocess.run(["go", *arguments], check=True, capture_output=True, text=True).stdout


def _source(program):
    """The module's directory, which has the CRDs and webhook configurations that go with the binary."""
    if not (PROGRAMS / program).exists():
        raise SandboxError(f"{PROGRAMS / program} is missing; run `make test-upstream`")
    module = next(
        line.split() for line in _go("version", "-m", PROGRAMS / program).splitlines() if line.startswith("\tmod")
    )
    return Path(json.loads(_go("mod", "download", "-json", f"{module[1]}@{module[2]}"))["Dir"])


def _start(sandbox, program, group, configuration, wanted_hook=lambda _: True, wrapper=()):
    config, source, port = sandbox.config, _source(program), free_port()
    sandbox.kubectl("apply", "--server-side", "-f", str(source / "config/components/crd/bases"))
    sandbox.await_definitions()
    settings = {
        "apiVersion": group,
        "kind": "Configuration",
        "internalCertManagement": {"enable": False},
        "leaderElection": {"leaderElect": False},
        "webhook": {"host": "127.0.0.1", "port": port, "certDir": str(config.pki(""))},
        "metrics": {"bindAddress": "0"},
        "health": {"healthProbeBindAddress": "0"},
    }
    path = config.directory / "pki" / f"{program}.json"
    path.write_text(json.dumps(settings | configuration))
    with config.log(program).open("ab") as log:
        env = {MARKER: config.id, "KUBECONFIG": str(config.kubeconfig), "PATH": os.environ["PATH"], "HOME": "/none"}
        _running.append(
            subprocess.Popen(
                tied_to_parent([*wrapper, PROGRAMS / program, f"--config={path}"]), env=env, stdout=log, stderr=log
            )
        )
    hooks = list(yaml.safe_load_all((source / "config/components/webhook/manifests.yaml").read_text()))
    for kind in hooks:
        kind["metadata"]["name"] = program
        kind["webhooks"] = list(filter(wanted_hook, kind["webhooks"]))
        for hook in kind["webhooks"]:
            url = f"https://127.0.0.1:{port}{hook['clientConfig']['service']['path']}"
            hook["clientConfig"] = {"url": url, "caBundle": credentials.ca_bundle(config)}
    wait_for(lambda: _running[-1].poll() or "Starting workers" in config.log(program).read_text(), program)
    assert _running[-1].poll() is None, config.log(program).read_text()[-2000:]
    sandbox.apply(*hooks)
    return _running[-1]


def install_jobset(sandbox):
    _start(sandbox, "jobset", "config.jobset.x-k8s.io/v1alpha1", {})


def install_kueue(sandbox):
    configuration = {
        "integrations": {"frameworks": ["jobset.x-k8s.io/jobset"]},
        "featureGates": {"VisibilityOnDemand": False},  # Its server listens on every address.
    }
    groups = (["jobset.x-k8s.io"], ["kueue.x-k8s.io"])
    # Kueue insists on a certificate at a fixed path, so it gets an /etc of its own.
    script = (
        'set -e; mount -t tmpfs x /etc; mkdir -p /etc/kueue/metrics; ln -s "$0" /etc/kueue/metrics/certs; exec "$@"'
    )
    return _start(
        sandbox,
        "kueue",
        "config.kueue.x-k8s.io/v1beta2",
        configuration,
        wanted_hook=lambda hook: hook["rules"][0]["apiGroups"] in groups,
        wrapper=["unshare", "--map-root-user", "--mount", "sh", "-c", script, sandbox.config.pki("")],
    )

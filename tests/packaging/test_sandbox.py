"""The sandbox starts, is closed to strangers, and leaves nothing behind."""

import platform
import ssl
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

from reslice_sandbox import SandboxError, processes, tools
from reslice_sandbox.sandbox import Sandbox, wait_for
from tests.support.commands import reslice

RESLICE = Path(sys.executable).parent / "reslice"


def test_up_leaves_a_kubeconfig_and_a_crash_leaves_no_process(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    subprocess.run(
        [RESLICE, "sandbox", "up", "--dir", tmp_path, "--slices", "2", "--accelerator", "v6e-16"], check=True
    )
    sandbox = Sandbox.open(tmp_path)
    try:
        assert (
            sandbox.kubectl("get", "nodes", "-l", "cloud.google.com/gke-tpu-topology=4x4", "-o", "name").count("\n")
            == 8
        )
        assert "a sandbox is running" in reslice("sandbox", "up", "--dir", tmp_path).err
        overrides = '--overrides={"spec": {"tolerations": [{"operator": "Exists"}]}}'
        sandbox.kubectl(
            "run",
            "family",
            "--image=none",
            overrides,
            "--command",
            "--",
            "sh",
            "-c",
            "setsid sleep 777 & sleep 778",
        )
        wait_for(lambda: processes.members(sandbox.config.id, "sleep"), "the pod")
        (supervisor,) = processes.members(sandbox.config.id, "reslice_sandbox.supervisor")
        supervisor.kill()
        wait_for(lambda: not processes.members(sandbox.config.id), "every process to end")
    finally:
        assert reslice("sandbox", "down", "--dir", tmp_path).code == 0
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_everything_listens_on_loopback_and_wants_credentials(sandbox):
    listeners = []
    for process in processes.members(sandbox.config.id):
        try:
            listeners += [c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        except psutil.NoSuchProcess:
            continue
    assert listeners
    assert all(ip.removeprefix("::ffff:").startswith("127.") for ip in listeners)
    config = sandbox.config
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=config.pki("ca.crt")))
    stranger = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
    with pytest.raises(urllib.error.HTTPError, match="401"):
        stranger.open(f"{config.server}/api/v1/pods")
    for port in (config.etcd_port, config.etcd_peer_port, config.kubelet_port, config.webhook_port):
        with pytest.raises(OSError) as refusal:
            stranger.open(f"https://127.0.0.1:{port}/version")
        assert not isinstance(refusal.value, urllib.error.HTTPError), "it must not get past the handshake"


def test_a_directory_with_files_of_the_same_names_is_left_alone(tmp_path):
    (tmp_path / "kubeconfig").write_text("mine")
    assert "kubeconfig is in the way" in reslice("sandbox", "up", "--dir", tmp_path).err
    assert (tmp_path / "kubeconfig").read_text() == "mine"


def test_an_unsupported_platform_is_told_so(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert "needs Linux" in reslice("demo").err


def test_a_failed_download_says_what_to_do(monkeypatch, tmp_path):
    (tmp_path / "empty-channel").mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("RESLICE_CONDA_CHANNEL", (tmp_path / "empty-channel").as_uri())
    with pytest.raises(SandboxError, match=r"(?s)cannot download the Kubernetes control plane.*Check the network"):
        tools.install()
    assert not tools.are_installed()

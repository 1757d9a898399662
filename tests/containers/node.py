"""A sandbox with one real node: a kubelet, containerd and runc. Its pods are on a bridge with no way out."""

import json
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from reslice_operator.backends.kubernetes.client import NODES, PODS
from reslice_operator.backends.kubernetes.views import holds
from reslice_sandbox import processes
from reslice_sandbox.sandbox import OPERATOR_NAMESPACE, Sandbox, wait_for
from tests.containers import images

NAME, ADDRESS, CHANNEL_ADDRESS = "real", "10.96.0.1", "10.96.1.1"
SELECTOR = {"kubernetes.io/hostname": NAME}
_SOCKET = "/run/containerd/containerd.sock"
_CONTAINERD = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.PAUSE}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{bin_dir = "{images.BUILD}/usr/lib/cni", conf_dir = "/run/cni.d"}}
"""
_ADDRESSES = {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
_NETWORK = {"cniVersion": "0.4.0", "name": "pods", "type": "bridge", "isGateway": True, "ipam": _ADDRESSES}


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)


def _serve(address, find_target):
    """Stands in for kube-proxy, for one Service."""
    subprocess.run(["ip", "address", "add", f"{address[0]}/32", "dev", "lo"], check=True)
    listener = socket.create_server(address)

    def carry(client):
        with client, suppress(OSError, IndexError), socket.create_connection(find_target()) as server:
            threading.Thread(target=_copy, args=(server, client), daemon=True).start()
            _copy(client, server)

    def accept():
        while True:
            threading.Thread(target=carry, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


class Cluster(Sandbox):
    service_address = ADDRESS

    def ctr(self, *arguments):
        command = [f"{images.BUILD}/usr/bin/ctr", "--namespace=k8s.io", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def _run(self, *command, until):
        env, log = {"PATH": images.PATH, processes.MARKER: self.config.id}, self.config.log(command[0])
        with log.open("ab") as output:
            server = subprocess.Popen(list(map(str, command)), env=env, stdout=output, stderr=output)
        wait_for(lambda: server.poll() is not None or until in log.read_text(), command[0])
        assert server.poll() is None, log.read_text()[-3000:]

    def _start_containerd(self):
        Path("/run/cni.d").mkdir()
        Path("/run/cni.d/pods.conf").write_text(json.dumps(_NETWORK))
        Path("/run/containerd.toml").write_text(_CONTAINERD)
        self._run("containerd", "--config=/run/containerd.toml", until="successfully booted")
        for archive in images.IMAGES.iterdir():
            self.ctr("images", "import", archive)

    def _start_kubelet(self):
        config = self.config
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{_SOCKET}",
            "authentication": {"x509": {"clientCAFile": str(config.pki("ca.crt"))}},
            "authorization": {"mode": "AlwaysAllow"},
            "tlsCertFile": str(config.pki("tls.crt")),
            "tlsPrivateKeyFile": str(config.pki("tls.key")),
            "volumePluginDir": "/var/lib/kubelet/volume-plugins",
            "resolvConf": "",
            "oomScoreAdj": 0,
            "makeIPTablesUtilChains": False,
            "nodeLeaseDurationSeconds": 8,
            "failSwapOn": False,
            "evictionHard": {"memory.available": "1Mi"},
            "imageGCHighThresholdPercent": 100,
        }
        config.pki("kubelet.json").write_text(json.dumps(settings))
        options = f"--kubeconfig={config.kubeconfig}", f"--hostname-override={NAME}", f"--node-ip={ADDRESS}"
        self._run("kubelet", f"--config={config.pki('kubelet.json')}", *options, until="Successfully registered node")
        wait_for(lambda: holds(self.request("GET", NODES.path(name=NAME)), "Ready"), "the node")

    def _install(self, slices, shape):
        _serve((ADDRESS, 443), lambda: ("127.0.0.1", self.config.api_port))
        _serve((CHANNEL_ADDRESS, 8443), lambda: (self.ready_operators()[0]["status"]["podIP"], 8443))
        self._start_containerd()
        self._start_kubelet()
        super()._install(slices, shape)

    def install_chart(self, values=None):
        repository, _, tag = images.OPERATOR.partition(":")
        ours = {
            "image": {"repository": repository, "tag": tag, "pullPolicy": "Never"},
            "channel": {"url": f"https://{CHANNEL_ADDRESS}:8443", "extraIPs": [CHANNEL_ADDRESS]},
            "bindAddress": "0.0.0.0",
            "nodeSelector": SELECTOR,
        }
        super().install_chart(ours | (values or {}))

    def scale_operator(self, replicas):
        self.kubectl("scale", "deployment/reslice", f"--replicas={replicas}", "-n", OPERATOR_NAMESPACE)
        if replicas:
            self.await_operators(replicas)
        else:
            wait_for(lambda: not self.request("GET", PODS.path(OPERATOR_NAMESPACE))["items"], "the operator to go")

    def process_id(self, pod):
        """Of the first process of its container, as the node sees it."""
        container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        return next(int(line.split()[1]) for line in self.ctr("tasks", "list").splitlines() if container in line)

"""Talks to a sandbox's API server, directly or through kubectl and Helm. It cannot reach any other cluster."""

import json
import os
import subprocess

import urllib3

from reslice_operator.api.model import Json
from reslice_sandbox import SandboxError, processes
from reslice_sandbox.config import Config


class Client:
    def __init__(self, config: Config) -> None:
        self.config = config
        # Connections are reused, because callers poll and a TLS handshake costs more than the request.
        self._connections = urllib3.PoolManager(ca_certs=str(config.pki("ca.crt")), retries=False, timeout=30)

    def is_serving(self) -> bool:
        try:
            return bool(self.read("/readyz"))
        except SandboxError:
            return False

    def read(self, path: str, method: str = "GET", body: Json | None = None) -> str:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.config.token}", "Content-Type": content_type}
        data = None if body is None else json.dumps(body).encode()
        try:
            response = self._connections.request(method, self.config.server + path, body=data, headers=headers)
        except urllib3.exceptions.HTTPError as error:
            raise SandboxError(f"{method} {path}: {error}") from None
        text = response.data.decode(errors="replace")
        if response.status >= 300:
            raise SandboxError(f"{method} {path}: {text}")
        return text

    def request(self, method: str, path: str, body: Json | None = None) -> Json:
        return dict(json.loads(self.read(path, method, body)))

    def apply(self, *objects: Json) -> None:
        self.kubectl("apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        return self._tool("kubectl", *arguments, stdin=stdin)

    def helm(self, *arguments: str, stdin: str = "") -> str:
        return self._tool("helm", *arguments, stdin=stdin)

    def _tool(self, program: str, *arguments: str, stdin: str) -> str:
        if not self.config.kubeconfig.exists():  # The program would try whatever listens on localhost:8080.
            raise SandboxError(f"{self.config.kubeconfig} is gone")
        cache = str(self.config.directory / "cache")
        # A bare environment, so that nothing of the user's own clusters can leak in.
        env = {"KUBECONFIG": str(self.config.kubeconfig), "HOME": cache, "PATH": os.environ.get("PATH", "")}
        command = processes.tied_to_parent([self.config.tools / program, *arguments])
        result = subprocess.run(command, input=stdin, env=env, capture_output=True, text=True)
        if result.returncode:
            raise SandboxError(f"{program} {arguments[0]} failed: {result.stderr.strip()}")
        return result.stdout

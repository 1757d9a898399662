"""What one sandbox is made of. It is stored in the sandbox's directory, where its processes read it."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict

FILE_NAME = "sandbox.json"
LOOPBACK_SERVICE = "127.255.0.1"


class Config(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: str
    directory: Path
    tools: Path
    working_directory: Path
    """Where pods run, unless they have a `workingDir`."""
    token: str
    etcd_port: int
    etcd_peer_port: int
    api_port: int
    kubelet_port: int
    webhook_port: int
    channel_port: int
    jobset_stand_in: bool = True
    service_address: str = LOOPBACK_SERVICE
    """The API server's address as a Service, which is the first of their range."""

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls.model_validate_json((directory / FILE_NAME).read_text())

    @property
    def kubeconfig(self) -> Path:
        return self.directory / "kubeconfig"

    @property
    def server(self) -> str:
        return f"https://127.0.0.1:{self.api_port}"

    def pki(self, name: str) -> Path:
        return self.directory / "pki" / name

    def log(self, name: str) -> Path:
        return self.directory / "logs" / f"{name}.log"

"""The operator's configuration, from `RESLICE_OPERATOR_*` variables that the chart sets."""

from pathlib import Path

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from reslice_operator.backends.kubernetes.node_signals import WITHOUT_VALUE, NodeSignals


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="RESLICE_OPERATOR_", env_ignore_empty=True, frozen=True)

    url: str
    """How workloads reach the channel."""
    tls_directory: Path
    bind_address: str = "0.0.0.0"
    channel_port: int = 8443
    metrics_port: int = 8080
    watch_namespace: str | None = None
    namespace: str = "default"
    pod_name: str = "reslice"
    lease: str = "reslice"
    """The Lease that replicas compete for."""
    lease_seconds: float = 15
    progress_seconds: float = Field(default=10, gt=0)
    resync_seconds: float = Field(default=60, gt=0)
    log_level: str = "INFO"
    node_signals: NodeSignals = WITHOUT_VALUE

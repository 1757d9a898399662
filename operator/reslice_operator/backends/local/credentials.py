"""The channel's certificate and the hosts' tokens. Other users of this machine can reach loopback too."""

import hmac
import secrets
from pathlib import Path


class Credentials:
    def __init__(self, directory: Path) -> None:
        self.ca, self.certificate, self.key = directory / "ca.crt", directory / "tls.crt", directory / "tls.key"
        self._secret = directory / "secret"

    def create(self) -> None:
        from reslice_operator.control.certificates import create_loopback_certificate  # Only the launcher needs it.

        create_loopback_certificate(self.ca.parent)
        self._secret.write_bytes(secrets.token_bytes(32))

    def _sign(self, text: str) -> str:
        return hmac.new(self._secret.read_bytes(), text.encode(errors="replace"), "sha256").hexdigest()

    def peer_secret(self) -> str:
        return self._sign("peers")

    def token(self, host_uid: str) -> str:
        """It is derived, not stored, so that a restarted controller accepts it."""
        return f"{host_uid}.{self._sign(f'host {host_uid}')}"

    async def host_of(self, token: str) -> str | None:
        uid = token.rpartition(".")[0]
        return uid if token.isascii() and hmac.compare_digest(token, self.token(uid)) else None

"""The channel's certificate and the hosts' tokens. Other users can reach the same ports."""

import hmac
import secrets
from functools import cached_property
from pathlib import Path


class Credentials:
    def __init__(self, directory: Path) -> None:
        self.ca, self.certificate, self.key = directory / "ca.crt", directory / "tls.crt", directory / "tls.key"
        self._secret_file = directory / "secret"

    def create(self, address: str) -> None:
        from reslice_operator.control.certificates import create_certificate  # Only the launcher needs it.

        create_certificate(self.ca.parent, address)
        self._secret_file.write_bytes(secrets.token_bytes(32))

    @cached_property
    def _secret(self) -> bytes:
        return self._secret_file.read_bytes()

    def _sign(self, text: str) -> str:
        return hmac.new(self._secret, text.encode(errors="replace"), "sha256").hexdigest()

    def peer_secret(self) -> str:
        return self._sign("peers")

    def token(self, host_uid: str) -> str:
        """It is derived, not stored, so that a restarted controller accepts it."""
        return f"{host_uid}.{self._sign(f'host {host_uid}')}"

    async def host_of(self, token: str) -> str | None:
        uid = token.rpartition(".")[0]
        return uid if token.isascii() and hmac.compare_digest(token, self.token(uid)) else None

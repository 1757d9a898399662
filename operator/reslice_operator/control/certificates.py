"""A certificate for the servers of one machine, from an authority that is used once."""

import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID


def create_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    encoding, form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    path.touch(mode=0o600)
    path.write_bytes(key.private_bytes(encoding, form, serialization.NoEncryption()))
    return key


def create_certificate(directory: Path, *addresses: str) -> None:
    """Writes `ca.crt`, `tls.crt` and `tls.key`. The authority's own key is not kept."""
    ca_key, key = ec.generate_private_key(ec.SECP256R1()), create_key(directory / "tls.key")
    (directory / "ca.crt").write_bytes(_certificate("ca", addresses, ca_key, ca_key))
    (directory / "tls.crt").write_bytes(_certificate("tls", addresses, key, ca_key))


def _certificate(
    name: str, addresses: Sequence[str], key: ec.EllipticCurvePrivateKey, ca_key: ec.EllipticCurvePrivateKey
) -> bytes:
    def subject(common_name: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])

    now, is_ca = datetime.now(UTC), key is ca_key
    names = [*(x509.IPAddress(ipaddress.ip_address(address)) for address in addresses), x509.DNSName("localhost")]
    usage = x509.KeyUsage(True, False, False, False, False, is_ca, False, False, False)
    return (
        x509.CertificateBuilder(subject("ca"), subject(name), key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + timedelta(days=365))
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), critical=False)
        .sign(ca_key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )

"""Keys, certificates and kubeconfigs. A pod runs as this user, so every server requires credentials."""

import base64
import ipaddress
import json
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from reslice_sandbox.config import Config


def _certificate(name: str, key: ec.EllipticCurvePrivateKey, ca_key: ec.EllipticCurvePrivateKey) -> bytes:
    def subject(common_name: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])

    now, is_ca = datetime.now(UTC), key is ca_key
    loopback = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("localhost")]
    usage = x509.KeyUsage(True, False, False, False, False, is_ca, False, False, False)
    return (
        x509.CertificateBuilder(subject("ca"), subject(name), key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + timedelta(days=365))
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectAlternativeName(loopback), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), critical=False)
        .sign(ca_key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )


def create(config: Config) -> None:
    """One certificate, `tls.crt`, serves every server of the sandbox, and every client of etcd or the kubelet."""
    config.pki("").mkdir(mode=0o700)
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("ca", "tls", "accounts")}
    for name in ("ca", "tls"):
        config.pki(f"{name}.crt").write_bytes(_certificate(name, keys[name], keys["ca"]))
    for name in ("tls", "accounts"):
        pem = keys[name].private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        config.pki(f"{name}.key").write_bytes(pem)
    config.pki("tokens.csv").write_text(f"{config.token},admin,admin,system:masters\n")
    config.kubeconfig.touch(mode=0o600)
    config.kubeconfig.write_text(kubeconfig(config, config.token))
    _write_webhook_credentials(config)


def _write_webhook_credentials(config: Config) -> None:
    """Makes the API server present its client certificate to the stand-in's webhook."""
    user = {"client-certificate": str(config.pki("tls.crt")), "client-key": str(config.pki("tls.key"))}
    users = {"apiVersion": "v1", "kind": "Config", "users": [{"name": "*", "user": user}]}
    config.pki("webhooks.json").write_text(json.dumps(users))
    group = {"apiVersion": "apiserver.config.k8s.io/v1"}
    webhooks = group | {
        "kind": "WebhookAdmissionConfiguration",
        "kubeConfigFile": str(config.pki("webhooks.json")),
    }
    plugins = [{"name": "ValidatingAdmissionWebhook", "configuration": webhooks}]
    config.pki("admission.json").write_text(json.dumps(group | {"kind": "AdmissionConfiguration", "plugins": plugins}))


def ca_bundle(config: Config) -> str:
    return base64.b64encode(config.pki("ca.crt").read_bytes()).decode()


def kubeconfig(config: Config, token: str, namespace: str = "default") -> str:
    # A path, since the Python client copies inline data to a temporary file, which a killed process leaves behind.
    cluster = {"server": config.server, "certificate-authority": str(config.pki("ca.crt"))}
    context = {"cluster": "sandbox", "user": "sandbox", "namespace": namespace}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": "sandbox", "user": {"token": token}}],
            "contexts": [{"name": "sandbox", "context": context}],
        },
        indent=2,
    )


def server_tls(config: Config, *, verify_clients: bool) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=config.pki("ca.crt"))
    context.load_cert_chain(config.pki("tls.crt"), config.pki("tls.key"))
    context.verify_mode = ssl.CERT_REQUIRED if verify_clients else ssl.CERT_NONE
    return context

"""Where the API server is, and the kubeconfig that leads the controller to the sidecar instead."""

import base64
import ipaddress
import os
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from yarl import URL

from ballast.model.messages import BadInput

LOOPBACK = "127.0.0.1"
ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# Longer than any pod lives.
CERTIFICATE_DAYS = 20 * 365


class Upstream(NamedTuple):
    url: str
    tls: ssl.SSLContext
    namespace: str
    # How the controller logs in. The sidecar itself never does.
    user: dict[str, str]


def of_the_pod() -> Upstream:
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    if not host or not (ACCOUNT / "ca.crt").exists():
        raise BadInput("this is no pod with a service account's token. Give --kubeconfig.")
    return Upstream(
        str(URL.build(scheme="https", host=host, port=int(port or 443))),
        ssl.create_default_context(cafile=ACCOUNT / "ca.crt"),
        (ACCOUNT / "namespace").read_text().strip(),
        {"tokenFile": str(ACCOUNT / "token")},
    )


def of_kubeconfig(path: Path) -> Upstream:
    def named(kind: str, name: str) -> Any:
        return {each["name"]: each[kind] for each in config[f"{kind}s"]}[name]

    try:
        config = msgspec.yaml.decode(path.read_bytes())
        context = named("context", config["current-context"])
        cluster, user = named("cluster", context["cluster"]), named("user", context["user"]) or {}
        file, data = (cluster.get(f"certificate-authority{end}") for end in ("", "-data"))
        tls = ssl.create_default_context(
            cafile=file and path.parent / file, cadata=data and base64.b64decode(data).decode()
        )
        url = cluster["server"]
        login = {key: user[key] for key in ("token", "tokenFile") if user.get(key)}
    except OSError as error:
        raise BadInput(f"{path}, or its CA, cannot be read: {error.strerror}") from None
    except (msgspec.DecodeError, LookupError, TypeError, AttributeError, ValueError):
        # The parser's words may quote a token.
        raise BadInput(f"{path} is no kubeconfig with a current context.") from None
    if user and not login:
        raise BadInput(f"{path}: only a token or a tokenFile can pass through the sidecar.")
    if "tokenFile" in login:
        login["tokenFile"] = str((path.parent / login["tokenFile"]).absolute())
    login = login or {"tokenFile": str(ACCOUNT / "token")}
    return Upstream(url, tls, context.get("namespace") or "default", login)


def _write(path: Path, content: bytes, mode: int) -> None:
    """Whole or not at all, since the controller may read it at any time."""
    draft = path.with_suffix(".draft")
    draft.unlink(missing_ok=True)
    draft.touch(0o600)
    draft.write_bytes(content)
    draft.chmod(mode)
    draft.replace(path)


def _self_signed() -> bytes:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=ballast-sidecar")
    address = x509.IPAddress(ipaddress.ip_address(LOOPBACK))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=CERTIFICATE_DAYS))
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(pem, pkcs8, serialization.NoEncryption()) + certificate.public_bytes(
        pem
    )


class Folder:
    """The controller reads its kubeconfig once, so a restart keeps the port and the key."""

    def __init__(self, path: Path) -> None:
        self._key, self._kubeconfig = path / "sidecar.pem", path / "kubeconfig"
        path.mkdir(parents=True, exist_ok=True)
        if not self._key.exists():
            _write(self._key, _self_signed(), 0o600)

    @property
    def port(self) -> int:
        """0 at the first start."""
        if not self._kubeconfig.exists():
            return 0
        config = msgspec.json.decode(self._kubeconfig.read_bytes())
        return URL(config["clusters"][0]["cluster"]["server"]).port or 0

    def tls(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._key)
        return context

    def write_kubeconfig(self, port: int, upstream: Upstream) -> None:
        certificate = x509.load_pem_x509_certificate(self._key.read_bytes())
        authority = base64.b64encode(certificate.public_bytes(serialization.Encoding.PEM)).decode()
        parts = {
            "cluster": {
                "server": f"https://{LOOPBACK}:{port}",
                "certificate-authority-data": authority,
            },
            "user": upstream.user,
            "context": {"cluster": "sidecar", "user": "sidecar", "namespace": upstream.namespace},
        }
        config = {"apiVersion": "v1", "kind": "Config", "current-context": "sidecar"}
        lists = {f"{kind}s": [{"name": "sidecar", kind: part}] for kind, part in parts.items()}
        # The controller runs as another user.
        mode = 0o600 if "token" in upstream.user else 0o644
        _write(self._kubeconfig, msgspec.json.encode(config | lists), mode)

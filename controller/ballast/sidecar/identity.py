"""Where the API server is, and the kubeconfig that leads the controller to the sidecar instead."""

import base64
import ipaddress
import os
import ssl
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from yarl import URL

from ballast.model.messages import BadInput

LOOPBACK = "127.0.0.1"
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# The certificate is never renewed, so it must outlast any pod.
_CERTIFICATE_DAYS = 20 * 365


class Upstream(NamedTuple):
    """The real API server, and what the controller needs in order to use it."""

    url: str
    # Reads its CA afresh, since that may be rotated.
    tls: Callable[[], ssl.SSLContext]
    namespace: str
    # The kubeconfig `user` with which the controller logs in. The sidecar itself never does.
    user: dict[str, str]


def _trusting(file: Path | None, data: str | None = None) -> ssl.SSLContext:
    """Return a context that trusts this CA as kubectl does, even if it is signed by another."""
    context = ssl.create_default_context(cafile=file, cadata=data)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def upstream_of_pod() -> Upstream:
    """Return the API server of the pod that this process runs in, or raise BadInput."""
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    port = os.environ.get("KUBERNETES_SERVICE_PORT")
    if not host or not (_ACCOUNT / "ca.crt").exists():
        raise BadInput("this is no pod with a service account's token. Give --kubeconfig.")
    return Upstream(
        str(URL.build(scheme="https", host=host, port=int(port or 443))),
        partial(_trusting, _ACCOUNT / "ca.crt"),
        (_ACCOUNT / "namespace").read_text().strip(),
        {"tokenFile": str(_ACCOUNT / "token")},
    )


def upstream_of_kubeconfig(path: Path) -> Upstream:
    """Return the API server of a kubeconfig's current context, or raise BadInput.

    The user must have a token or a token file. An empty user stands for the pod's service account.
    """

    def named(kind: str, name: str) -> Any:
        return {each["name"]: each[kind] for each in config[f"{kind}s"]}[name]

    try:
        config = msgspec.yaml.decode(path.read_bytes())
        context = named("context", config["current-context"])
        cluster = named("cluster", context["cluster"])
        user = named("user", context["user"]) or {}
        file = cluster.get("certificate-authority")
        data = cluster.get("certificate-authority-data")
        tls = partial(
            _trusting, file and path.parent / file, data and base64.b64decode(data).decode()
        )
        tls()
        url = cluster["server"]
        login = {key: user[key] for key in ("token", "tokenFile") if user.get(key)}
    except OSError as error:
        raise BadInput(f"{path}, or its CA, cannot be read: {error.strerror}") from None
    except (msgspec.DecodeError, LookupError, TypeError, AttributeError, ValueError):
        # The error's own text is left out, since it may quote a token.
        raise BadInput(f"{path} is no kubeconfig with a current context.") from None
    if user and not login:
        raise BadInput(f"{path}: only a token or a tokenFile can pass through the sidecar.")
    if "tokenFile" in login:
        login["tokenFile"] = str((path.parent / login["tokenFile"]).absolute())
    login = login or {"tokenFile": str(_ACCOUNT / "token")}
    return Upstream(url, tls, context.get("namespace") or "default", login)


def _write_atomically(path: Path, content: bytes, mode: int) -> None:
    """Write a file whole or not at all, since the controller may read it at any time."""
    draft = path.with_suffix(".draft")
    draft.unlink(missing_ok=True)
    draft.touch(0o600)
    draft.write_bytes(content)
    draft.chmod(mode)
    draft.replace(path)


def _self_signed() -> bytes:
    """Return a new private key and its self-signed certificate for the loopback address, as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=ballast-sidecar")
    address = x509.IPAddress(ipaddress.ip_address(LOOPBACK))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=_CERTIFICATE_DAYS))
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret + certificate.public_bytes(pem)


class Folder:
    """The directory that holds the sidecar's key and the controller's kubeconfig.

    The controller reads its kubeconfig only once, so a restarted sidecar keeps its port and key.
    """

    def __init__(self, path: Path) -> None:
        self._key = path / "sidecar.pem"
        self._kubeconfig = path / "kubeconfig"
        path.mkdir(parents=True, exist_ok=True)
        if not self._key.exists():
            _write_atomically(self._key, _self_signed(), 0o600)

    @property
    def port(self) -> int:
        """The port of the previous run, or 0 at the first start, which asks for any free one."""
        if not self._kubeconfig.exists():
            return 0
        config = msgspec.json.decode(self._kubeconfig.read_bytes())
        return URL(config["clusters"][0]["cluster"]["server"]).port or 0

    def tls(self) -> ssl.SSLContext:
        """Return the TLS context with which the sidecar serves."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._key)
        return context

    def write_kubeconfig(self, port: int, upstream: Upstream) -> None:
        """Write the kubeconfig that leads the controller to this port, with its usual login."""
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
        # The controller runs as another user, so all may read the file unless it holds a token.
        mode = 0o600 if "token" in upstream.user else 0o644
        _write_atomically(self._kubeconfig, msgspec.json.encode(config | lists), mode)

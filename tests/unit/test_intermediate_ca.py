"""Like kubectl, Ballast and its sidecar trust a cluster's CA that is signed by another."""

import asyncio
import ipaddress
import json
import ssl
from datetime import UTC, datetime, timedelta

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from ballast.kube.api import Api
from ballast.model.names import Access
from ballast.sidecar.identity import LOOPBACK, upstream_of_kubeconfig


def issue(name, extension, issuer=None):
    """A key and its certificate, which the `issuer`'s key signs."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    signer, parent = (issuer[0], issuer[1].subject) if issuer else (key, subject)
    builder = x509.CertificateBuilder(parent, subject, key.public_key(), 1)
    builder = builder.not_valid_before(now - timedelta(1)).not_valid_after(now + timedelta(1))
    return key, builder.add_extension(extension, critical=False).sign(signer, hashes.SHA256())


def test_the_root_need_not_be_in_the_kubeconfig(tmp_path):
    authority = x509.BasicConstraints(ca=True, path_length=None)
    middle = issue("middle", authority, issue("root", authority))
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(LOOPBACK))])
    key, leaf = issue("server", address, middle)
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (tmp_path / "server.pem").write_bytes(secret + leaf.public_bytes(Encoding.PEM))
    (tmp_path / "ca.crt").write_bytes(middle[1].public_bytes(Encoding.PEM))
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(tmp_path / "server.pem")

    async def answer(_):
        return web.json_response("reached")

    async def reach():
        app = web.Application()
        app.router.add_get("/version", answer)
        server = Server(app, host=LOOPBACK)
        await server.start_server(ssl=serving)
        url, path = f"https://{LOOPBACK}:{server.port}", tmp_path / "kubeconfig"
        parts = {
            "cluster": {"server": url, "certificate-authority": "ca.crt"},
            "user": {"token": "any"},
            "context": {"cluster": "a", "user": "a"},
        }
        lists = {f"{kind}s": [{"name": "a", kind: part}] for kind, part in parts.items()}
        path.write_text(json.dumps({"current-context": "a"} | lists))
        async with server, Api(Access(str(path))) as api, aiohttp.ClientSession() as session:
            tls = upstream_of_kubeconfig(path).tls()
            async with session.get(f"{url}/version", ssl=tls) as by_sidecar:
                return await api.get("/version"), await by_sidecar.read()

    assert asyncio.run(reach()) == (b'"reached"', b'"reached"')

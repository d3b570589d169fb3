"""Turns a kubeconfig's user into plain credentials, choosing among them as kubectl does."""

import asyncio
import json
import os
import sys
import time
from base64 import b64encode, urlsafe_b64decode
from contextlib import suppress
from pathlib import Path
from typing import Any

from ballast.model.errors import BadInput
from ballast.model.words import quoted

Settings = dict[str, Any]

_CERTIFICATES = ("client-certificate", "client-certificate-data")
_CLUSTER_INFO = (
    "server",
    "tls-server-name",
    "insecure-skip-tls-verify",
    "certificate-authority-data",
    "proxy-url",
    "disable-compression",
)


def _token(user: Settings) -> str:
    """The file wins while it can be read, since that is where a token is renewed."""
    with suppress(KeyError, OSError):
        if token := Path(user["tokenFile"]).read_text().strip():
            return token
    return str(user.get("token", ""))


def _id_token(provider: Settings, where: str) -> str:
    """Never renewed here: that would spend the refresh token, and log the user out of kubectl."""
    token: str = (provider.get("config") or {}).get("id-token") or ""
    with suppress(LookupError, ValueError):
        if json.loads(urlsafe_b64decode(token.split(".")[1] + "=="))["exp"] > time.time():
            return token
    raise BadInput(
        f"{where} has an OIDC token that is missing or has expired. Have kubectl renew it, with "
        "`kubectl version` in that context."
    )


def _cluster_info(cluster: Settings) -> Settings:
    info = {key: cluster[key] for key in _CLUSTER_INFO if key in cluster}
    if "certificate-authority" in cluster:
        authority = b64encode(Path(cluster["certificate-authority"]).read_bytes()).decode()
        info.setdefault("certificate-authority-data", authority)
    for each in cluster.get("extensions", ()):
        if each["name"] == "client.authentication.k8s.io/exec":
            info["config"] = each["extension"]
    return info


async def _from_plugin(plugin: Settings, cluster: Settings, where: str) -> Settings:
    """The client's own runner cannot tell a plugin of the cluster, and hides its prompts."""
    interactive = plugin.get("interactiveMode") != "Never" and os.isatty(0)
    spec: Settings = {"interactive": interactive}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = _cluster_info(cluster)
    request = {"apiVersion": plugin["apiVersion"], "kind": "ExecCredential", "spec": spec}
    variables = {each["name"]: each["value"] for each in plugin.get("env") or ()}
    variables["KUBERNETES_EXEC_INFO"] = json.dumps(request, default=str)
    failure = f"{where} got no credential from its exec plugin {quoted(plugin['command'], 200)}"
    try:
        process = await asyncio.create_subprocess_exec(
            plugin["command"],
            *(plugin.get("args") or ()),
            env=os.environ | variables,
            stdin=sys.stdin if interactive else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
        )
    except OSError as error:
        raise BadInput(f"{failure}: {error.strerror}. Install it, or correct its path.") from None
    answer, _ = await process.communicate()
    with suppress(LookupError, TypeError, ValueError):
        status = json.loads(answer)["status"]
        found = {"token": status["token"]} if status.get("token") else {}
        if status.get("clientCertificateData"):
            for key, field in ("certificate", "clientCertificateData"), ("key", "clientKeyData"):
                found[f"client-{key}-data"] = b64encode(status[field].encode()).decode()
        if found and not process.returncode:
            return found
    raise BadInput(f"{failure}. Log in with kubectl.")


async def credentials(user: Settings, cluster: Settings, where: str) -> Settings:
    """The same user, with nothing left for the client to fetch or renew."""
    if "as" in user:
        # Ignoring it would act with other rights than kubectl has.
        raise BadInput(f"{where} impersonates a user, which Ballast cannot. Use another context.")
    plain = {k: v for k, v in user.items() if k not in ("tokenFile", "exec", "auth-provider")}
    if token := _token(user):
        return plain | {"token": token}
    if "tokenFile" in user:
        # The client would go on as nobody, and no 401 would ever make it try again.
        raise BadInput(f"{where} got no credential from its tokenFile. Check that file.")
    if "exec" in user and not user.keys() & {"username", *_CERTIFICATES}:
        return plain | await _from_plugin(user["exec"], cluster, where)
    match user.get("auth-provider"):
        case None:
            return plain
        case {"name": "oidc"} as provider:
            return plain | {"token": _id_token(provider, where)}
        case {"name": "gcp"} as provider:
            # The client asks gcloud, which keeps its own login.
            return plain | {"auth-provider": provider}
    raise BadInput(f"{where} has an auth-provider that kubectl has dropped. Use an exec plugin.")

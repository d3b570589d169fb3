"""Finds the API server and the credentials for it, as kubectl would."""

import asyncio
import ipaddress
import json
import os
import sys
import time
from base64 import b64encode, urlsafe_b64decode
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml
from kubernetes.aio.client import Configuration
from kubernetes.aio.config import ConfigException, incluster_config, kube_config
from msgspec import Struct
from yarl import URL

from ballast.model.messages import BadInput, quoted, some
from ballast.model.names import NAMESPACE_PATTERN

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

POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")

Files = dict[Path, dict[str, Any]]
# Only libyaml takes JSON that is indented with tabs, as kubectl does.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PATHS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


def _variable(environment: Mapping[str, str], name: str) -> str:
    return environment.get(name.upper()) or environment.get(name.lower(), "")


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    return None


def _exempts(entry: str, host: str, port: int | None) -> bool:
    """Whether one entry of NO_PROXY covers the server. One that makes no sense covers nothing."""
    if entry == "*":
        return True
    address = _address(host)
    if "/" in entry:
        with suppress(ValueError):
            return address is not None and address in ipaddress.ip_network(entry, strict=False)
        return False
    if ":" in entry and not _address(entry):
        entry, _, only_port = entry.rpartition(":")
        if only_port not in ("", str(port)):
            return False
    if address:
        return address == _address(entry.strip("[]"))
    if entry.startswith((".", "*.")):
        return host.endswith(entry.removeprefix("*"))
    return bool(entry) and f".{host}".endswith(f".{entry}")


def _is_direct(server: URL, environment: Mapping[str, str]) -> bool:
    host = server.raw_host or ""
    if host == "localhost" or ((address := _address(host)) and address.is_loopback):
        return True
    entries = _variable(environment, "NO_PROXY").lower().split(",")
    return any(_exempts(entry.strip(), host, server.port) for entry in entries)


def proxy_for(server: str, proxy_url: str | None, environment: Mapping[str, str]) -> str | None:
    """`proxy_url` is the kubeconfig's, which wins. No message quotes it: it may hold a password."""
    source, proxy = "the kubeconfig's proxy-url", proxy_url
    if not proxy:
        target = URL(server)
        source = f"{target.scheme.upper()}_PROXY"
        if not (proxy := _variable(environment, source)) or _is_direct(target, environment):
            return None
    with suppress(ValueError):
        url = URL(proxy if "://" in proxy else f"http://{proxy}")
        if url.scheme.startswith("socks"):
            raise BadInput(
                f"{source} names a SOCKS proxy, which Ballast cannot use. Name an HTTP proxy, or "
                "run `kubectl proxy` and use a context whose server is its address."
            )
        if url.scheme in ("http", "https") and url.host:
            return str(url)
    raise BadInput(f"{source} is no proxy's address. Write http://HOST:PORT.")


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


class Access(Struct, frozen=True):
    """The flags that every command takes."""

    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None


def _entries(files: Files, kind: str) -> dict[str, tuple[Path, Settings]]:
    """The first file to use a name wins. Each entry keeps its folder, for relative paths."""
    return {
        str(entry["name"]): (path.absolute().parent, entry.get(kind) or {})
        for path, file in reversed(files.items())
        for entry in file.get(f"{kind}s") or ()
    }


def _settings(files: Files, kind: str, name: object) -> Settings:
    """As kubectl sees them: an empty value is none, and a path starts at its own file."""
    folder, written = _entries(files, kind).get(str(name), (Path(), {}))
    settings = {key: value for key, value in written.items() if value}
    if (plugin := settings.get("exec")) and os.sep in plugin["command"]:
        settings["exec"] = plugin | {"command": str(folder / plugin["command"])}
    return settings | {key: str(folder / settings[key]) for key in _PATHS if key in settings}


async def _from_files(files: Files, where: str, access: Access, into: Configuration) -> str:
    current = (file.get("current-context") for file in files.values())
    name = str(access.context or next(filter(None, current), ""))
    if name not in (known := _entries(files, "context")):
        cause = f"has no context {quoted(name)}" if name else "has no current context"
        remedy = f"Pass --context with one of: {some(list(known))}" if known else "Add one."
        raise BadInput(f"{where} {cause}. {remedy}")
    context, where = _settings(files, "context", name), f"context {quoted(name)} of {where}"
    if (wanted := str(context.get("cluster", ""))) not in _entries(files, "cluster"):
        raise BadInput(f"{where} names the cluster {quoted(wanted)}, which is not there. Add it.")
    cluster = _settings(files, "cluster", wanted)
    server = urlsplit(cluster.get("server", ""))
    if server.scheme not in ("https", "http") or not server.hostname or server.username:
        raise BadInput(f"{where} has no server of the form https://HOST:PORT. Correct its cluster.")
    if cluster.get("insecure-skip-tls-verify", True) is not True:
        # The client would take the text "false" for true.
        raise BadInput(f"{where} has text for insecure-skip-tls-verify. Write true or false.")
    # Like kubectl, send no credential in the clear.
    user = _settings(files, "user", context.get("user")) if server.scheme == "https" else {}
    cluster["server"] = server._replace(query="", fragment="").geturl()
    chosen = {
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": await credentials(user, cluster, where)}],
    }
    await kube_config.KubeConfigLoader(chosen, name).load_and_set(into)
    if not all(token.strip().isprintable() for token in into.api_key.values()):
        raise BadInput(f"{where} has a token of several lines. Join them.")
    return str(context.get("namespace") or "default")


def _parsed(path: Path) -> dict[str, Any]:
    try:
        return yaml.load(path.read_bytes(), _LOADER) or {}
    except yaml.MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        raise BadInput(
            f"cannot load credentials from {path}: {place} is not valid YAML. Correct it."
        ) from None


def _read(access: Access, where: str) -> Files:
    # Only the variable is a list.
    named = [where] if access.kubeconfig else where.split(os.pathsep)
    paths = [Path(name).expanduser() for name in named if name]
    return {path: _parsed(path) for path in paths if path.exists()}


def _from_pod(access: Access, where: str, into: Configuration) -> str:
    chosen = access.kubeconfig or access.context or os.environ.get("KUBECONFIG")
    if chosen or "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise BadInput(f"there is no kubeconfig at {where}. Pass --kubeconfig, or set KUBECONFIG.")
    try:
        incluster_config.load_incluster_config(into)
        return POD_NAMESPACE.read_text().strip()
    except (ConfigException, OSError):
        raise BadInput(
            "the pod has no service account token. Set automountServiceAccountToken to true."
        ) from None


async def load(access: Access) -> tuple[Configuration, str]:
    """The client's configuration, and the namespace."""
    configuration = Configuration()
    # Python 3.13 would refuse the CAs of older clusters, which kubectl accepts.
    configuration.disable_strict_ssl_verification = True
    # aiohttp has its own rules for proxy variables, and would send a login from ~/.netrc.
    configuration.client_session_kwargs = {"trust_env": False}
    where = access.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        if files := _read(access, where):
            default = await _from_files(files, where, access, configuration)
        else:
            default = _from_pod(access, where, configuration)
        configuration.proxy = proxy_for(configuration.host, configuration.proxy, os.environ)
    except BadInput:
        raise
    except Exception:
        # The messages of the parser and the client quote the file, tokens and all.
        raise BadInput(
            f"cannot load credentials from {where}. Check that kubectl works with them."
        ) from None
    namespace = access.namespace or default
    if not NAMESPACE_PATTERN.fullmatch(namespace):
        raise BadInput(f"{quoted(namespace)} is no namespace's name. Name Argo CD's with -n.")
    return configuration, namespace

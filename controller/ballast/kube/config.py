"""Finds the API server, the proxy and the credentials as kubectl would.

The Kubernetes client's own loader differs from kubectl in ways that would pick another server or
user, or spoil a login. So this module reads and merges the kubeconfig files, picks the context,
and turns its user into a plain token or certificate. The client gets only that one context. In a
pod with no kubeconfig, the service account is used. `load` is the entry point.

A kubeconfig holds secrets, so no message here quotes a credential or a library's error.
"""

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
from yarl import URL

from ballast.model.messages import BadInput, quoted, some
from ballast.model.names import NAMESPACE_PATTERN, Access

# The keys and values of one cluster, user or context in a kubeconfig.
_Settings = dict[str, Any]
# The parsed kubeconfig files, in their order of precedence.
_Files = dict[Path, dict[str, Any]]


# Choosing a proxy


def _proxy_variable(environment: Mapping[str, str], name: str) -> str:
    """Return a variable's value, by its name in upper case or else in lower case."""
    return environment.get(name.upper()) or environment.get(name.lower(), "")


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    return None


def _exempts(entry: str, host: str, port: int | None) -> bool:
    """Return whether one entry of NO_PROXY covers the server. A malformed one covers nothing."""
    if entry == "*":
        return True
    address = _ip_address(host)
    if "/" in entry:
        with suppress(ValueError):
            return address is not None and address in ipaddress.ip_network(entry, strict=False)
        return False
    if ":" in entry and not _ip_address(entry):
        entry, _, only_port = entry.rpartition(":")
        if only_port not in ("", str(port)):
            return False
    if address:
        return address == _ip_address(entry.strip("[]"))
    if entry.startswith((".", "*.")):
        return host.endswith(entry.removeprefix("*"))
    return bool(entry) and f".{host}".endswith(f".{entry}")


def _is_direct(server: URL, environment: Mapping[str, str]) -> bool:
    """Return whether the server is reached without a proxy: it is local, or in NO_PROXY."""
    host = server.raw_host or ""
    if host == "localhost" or ((address := _ip_address(host)) and address.is_loopback):
        return True
    entries = _proxy_variable(environment, "NO_PROXY").lower().split(",")
    return any(_exempts(entry.strip(), host, server.port) for entry in entries)


def proxy_for(server: str, proxy_url: str | None, environment: Mapping[str, str]) -> str | None:
    """Return the URL of the proxy through which to reach the server, or None.

    `proxy_url` is the kubeconfig's, which wins over the environment. No message quotes a proxy's
    URL, since it may hold a password.
    """
    proxy = proxy_url
    source = "the kubeconfig's proxy-url"
    if not proxy:
        target = URL(server)
        source = f"{target.scheme.upper()}_PROXY"
        if not (proxy := _proxy_variable(environment, source)) or _is_direct(target, environment):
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


# Getting a user's credentials

_CERTIFICATE_KEYS = ("client-certificate", "client-certificate-data")
# The settings of a cluster that are passed to an exec plugin as they are.
_CLUSTER_INFO_KEYS = (
    "server",
    "tls-server-name",
    "insecure-skip-tls-verify",
    "certificate-authority-data",
    "proxy-url",
    "disable-compression",
)


def _token(user: _Settings) -> str:
    """Return the user's token, or "" if there is none.

    The token file wins while it can be read, since that is where a token is renewed.
    """
    with suppress(KeyError, OSError):
        if token := Path(user["tokenFile"]).read_text().strip():
            return token
    return str(user.get("token", ""))


def _id_token(provider: _Settings, where: str) -> str:
    """Return an OIDC provider's ID token, and raise `BadInput` if it is missing or has expired.

    It is never renewed here. That would spend the refresh token, and log the user out of kubectl.
    """
    token: str = (provider.get("config") or {}).get("id-token") or ""
    with suppress(LookupError, ValueError):
        if json.loads(urlsafe_b64decode(token.split(".")[1] + "=="))["exp"] > time.time():
            return token
    raise BadInput(
        f"{where} has an OIDC token that is missing or has expired. Have kubectl renew it, with "
        "`kubectl version` in that context."
    )


def _cluster_info(cluster: _Settings) -> _Settings:
    """Return what an exec plugin with `provideClusterInfo` is told about the cluster."""
    info = {key: cluster[key] for key in _CLUSTER_INFO_KEYS if key in cluster}
    if "certificate-authority" in cluster:
        authority = b64encode(Path(cluster["certificate-authority"]).read_bytes()).decode()
        info.setdefault("certificate-authority-data", authority)
    for each in cluster.get("extensions", ()):
        if each["name"] == "client.authentication.k8s.io/exec":
            info["config"] = each["extension"]
    return info


async def _from_plugin(plugin: _Settings, cluster: _Settings, where: str) -> _Settings:
    """Run an exec plugin, and return its token or certificate as a user's settings.

    The client's own runner cannot tell a plugin about the cluster, and hides the plugin's prompts.
    """
    interactive = plugin.get("interactiveMode") != "Never" and os.isatty(0)
    spec: _Settings = {"interactive": interactive}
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


async def _plain_user(user: _Settings, cluster: _Settings, where: str) -> _Settings:
    """Return the user's settings with the credentials fetched, so the client need not do that.

    `where` names the context in messages.
    """
    if "as" in user:
        # If Ballast ignored the setting, it would act with other rights than kubectl does.
        raise BadInput(f"{where} impersonates a user, which Ballast cannot. Use another context.")
    plain = {k: v for k, v in user.items() if k not in ("tokenFile", "exec", "auth-provider")}
    if token := _token(user):
        return plain | {"token": token}
    if "tokenFile" in user:
        # The client would go on anonymously, and would get no 401 to make it read the file again.
        raise BadInput(f"{where} got no credential from its tokenFile. Check that file.")
    if "exec" in user and not user.keys() & {"username", *_CERTIFICATE_KEYS}:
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


# Reading the files, and choosing a context

POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# Only libyaml accepts JSON that is indented with tabs, as kubectl does.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


def _parsed(path: Path) -> dict[str, Any]:
    """Return a file's content. An error names the line, but does not quote it."""
    try:
        return yaml.load(path.read_bytes(), _LOADER) or {}
    except yaml.MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        raise BadInput(
            f"cannot load credentials from {path}: {place} is not valid YAML. Correct it."
        ) from None


def _read_files(access: Access, where: str) -> _Files:
    """Return those of the kubeconfig files in `where` that exist."""
    # KUBECONFIG is a list of files, but --kubeconfig names just one.
    named = [where] if access.kubeconfig else where.split(os.pathsep)
    paths = [Path(name).expanduser() for name in named if name]
    return {path: _parsed(path) for path in paths if path.exists()}


def _entries(files: _Files, kind: str) -> dict[str, tuple[Path, _Settings]]:
    """Return every cluster, user or context by name, each with the folder of its file.

    If several files use a name, the first one wins.
    """
    return {
        str(entry["name"]): (path.absolute().parent, entry.get(kind) or {})
        for path, file in reversed(files.items())
        for entry in file.get(f"{kind}s") or ()
    }


def _settings(files: _Files, kind: str, name: object) -> _Settings:
    """Return the settings of one cluster, user or context, as kubectl sees them.

    An empty value counts as absent, and a relative path starts at the folder of its own file.
    """
    folder, written = _entries(files, kind).get(str(name), (Path(), {}))
    settings = {key: value for key, value in written.items() if value}
    if (plugin := settings.get("exec")) and os.sep in plugin["command"]:
        settings["exec"] = plugin | {"command": str(folder / plugin["command"])}
    return settings | {key: str(folder / settings[key]) for key in _PATH_KEYS if key in settings}


async def _from_files(files: _Files, where: str, access: Access, into: Configuration) -> str:
    """Load the chosen context into the client's configuration, and return its namespace."""
    current = (file.get("current-context") for file in files.values())
    name = str(access.context or next(filter(None, current), ""))
    if name not in (known := _entries(files, "context")):
        cause = f"has no context {quoted(name)}" if name else "has no current context"
        remedy = f"Pass --context with one of: {some(list(known))}" if known else "Add one."
        raise BadInput(f"{where} {cause}. {remedy}")
    context = _settings(files, "context", name)
    where = f"context {quoted(name)} of {where}"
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
        "users": [{"name": name, "user": await _plain_user(user, cluster, where)}],
    }
    await kube_config.KubeConfigLoader(chosen, name).load_and_set(into)
    if not all(token.strip().isprintable() for token in into.api_key.values()):
        raise BadInput(f"{where} has a token of several lines. Join them.")
    return str(context.get("namespace") or "default")


def _from_pod(access: Access, where: str, into: Configuration) -> str:
    """Load the pod's service account into the client's configuration, and return its namespace.

    A user who named a kubeconfig or a context gets an error instead.
    """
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
    """Return the client's configuration and the namespace, or raise `BadInput` with a remedy."""
    configuration = Configuration()
    # Python 3.13 would refuse the CAs of older clusters, which kubectl accepts.
    configuration.disable_strict_ssl_verification = True
    # aiohttp would apply its own rules to the proxy variables, and send a login from ~/.netrc.
    configuration.client_session_kwargs = {"trust_env": False}
    where = access.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        if files := _read_files(access, where):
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


async def authorization(configuration: Configuration) -> dict[str, str]:
    """Return the headers that carry the current credentials."""
    try:
        settings = await configuration.auth_settings()
    except (ConfigException, OSError):
        raise BadInput("the service account's token cannot be read") from None
    return {each["key"]: each["value"].strip() for each in settings.values() if each["value"]}

"""Finds the API server and the credentials for it, as kubectl would."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml
from kubernetes.aio.client import Configuration
from kubernetes.aio.config import ConfigException, incluster_config, kube_config
from msgspec import Struct

from ballast.kube.login import Settings, credentials
from ballast.kube.proxy import proxy_for
from ballast.model.errors import BadInput
from ballast.model.names import NAMESPACE_PATTERN
from ballast.model.words import quoted, some

POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")

Files = dict[Path, dict[str, Any]]
# Only libyaml takes JSON that is indented with tabs, as kubectl does.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PATHS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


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

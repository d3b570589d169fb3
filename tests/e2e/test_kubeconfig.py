"""Ballast finds the server, the credentials and the namespace where kubectl does."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from base64 import urlsafe_b64encode

import pytest
import yaml

from ballast.demo.binaries import binary, cache_folder
from ballast.demo.processes import BALLAST, LOOPBACK, environment, free_port
from ballast.kube import config
from ballast.kube.api import Api, resource_path
from ballast.model.messages import BadInput
from tests.support.login_peers import Issuer, Tunnel

TOKEN = "s3cret-t0ken"
CLOSED = {"server": f"https://{LOOPBACK}:{free_port()}"}
EXEC_VERSION = "client.authentication.k8s.io/v1"


@pytest.fixture
def files(plane, tmp_path, monkeypatch):
    """`files(name, ...)` writes a kubeconfig that works unless told otherwise."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_folder().parent))  # Or kubectl is fetched anew.
    monkeypatch.setenv("HOME", str(tmp_path))

    def write(name, context="a", namespace="ns-a", user=None, cluster=None, encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        shutil.copy(plane.certificate, path.with_name("ca.crt"))
        cluster = cluster or {"server": plane.url, "certificate-authority": "ca.crt"}
        where = {"cluster": context, "user": context, "namespace": namespace}
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": context,
            "clusters": [{"name": context, "cluster": cluster}],
            "users": [{"name": context, "user": user or {"token": plane.token}}],
            "contexts": [{"name": context, "context": where}],
        }
        path.write_text(yaml.safe_dump(document), encoding, newline="\r\n")
        return path

    return write


def namespace_reached(**flags):
    async def reach():
        async with Api(config.Access(**flags)) as api:
            await api.get(resource_path("v1", "configmaps", api.namespace))
            return api.namespace

    return asyncio.run(reach())


def test_files_merge_and_flags_win(files, tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    first = files("one/config")
    second = files("two/config", "b", "ns-b", encoding="utf-16")
    shadowed = files("three/config", "a", "shadowed", user={"token": "wrong"})
    listed = [tmp_path / "missing", "", tmp_path / "empty", first, second, shadowed]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, listed)))
    assert namespace_reached() == "ns-a"
    assert namespace_reached(context="b") == "ns-b"
    assert namespace_reached(context="b", namespace="other") == "other"
    flagged = files("with:colon/config", namespace=None, encoding="utf-8-sig")
    assert namespace_reached(kubeconfig=str(flagged)) == "default"

    monkeypatch.setenv("KUBECONFIG", "")
    files(".kube/config", namespace="at-home")
    assert namespace_reached() == "at-home"


def test_token_files_and_plugins_are_found_beside_their_kubeconfig(plane, files):
    from_file = files("one/config", user={"tokenFile": "token"})
    from_file.with_name("token").write_text(f"{plane.token}\n")
    assert namespace_reached(kubeconfig=str(from_file)) == "ns-a"

    version = "client.authentication.k8s.io/v1"
    from_plugin = files("two/config", user={"exec": {"apiVersion": version, "command": "./login"}})
    answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": plane.token}}
    plugin = from_plugin.with_name("login")
    plugin.write_text(f"#!{sys.executable}\nprint({json.dumps(answer)!r})\n")
    plugin.chmod(0o700)
    assert namespace_reached(kubeconfig=str(from_plugin)) == "ns-a"


def test_no_credential_goes_over_plain_http(files):
    path = files("config", cluster={"server": f"http://{LOOPBACK}:{free_port()}"})
    configuration, _ = asyncio.run(config.load(config.Access(str(path))))
    assert not configuration.api_key


@pytest.mark.parametrize(
    ("settings", "flags", "cause"),
    [
        ({}, {"context": "typo"}, "has no context 'typo'. Pass --context with one of: a"),
        ({}, {"namespace": "argo*"}, "is no namespace's name"),
        ({"cluster": {"insecure-skip-tls-verify": True}}, {}, "has no server"),
        ({"cluster": {"server": f"https://me:{TOKEN}@{LOOPBACK}:1"}}, {}, "has no server"),
        ({"user": {"exec": {"apiVersion": "v1", "command": "false"}}}, {}, "got no credential"),
        ({"user": {"exec": {"apiVersion": "v1", "command": "./gone"}}}, {}, "No such file"),
        ({"user": {"tokenFile": "gone"}}, {}, "no credential from its tokenFile"),
        ({"user": {"auth-provider": {"name": "azure"}}}, {}, "Use an exec plugin"),
        ({"cluster": CLOSED | {"insecure-skip-tls-verify": "false"}}, {}, "Write true or false"),
        ({"cluster": CLOSED | {"proxy-url": f"socks5://me:{TOKEN}@{LOOPBACK}:1"}}, {}, "SOCKS"),
        ({"cluster": CLOSED | {"proxy-url": f"http://me:{TOKEN}@:x"}}, {}, "no proxy's address"),
        ({"user": {"token": TOKEN, "as": "viewer"}}, {}, "impersonates"),
        ({"user": {"token": f"{TOKEN}\n{TOKEN}"}}, {}, "token of several lines"),
        ({"user": {"token": TOKEN, "client-certificate": "gone"}}, {}, "cannot load credentials"),
        ({"user": {"client-certificate-data": "AAAA"}}, {}, "the kubeconfig's certificates"),
    ],
)
def test_a_kubeconfig_that_cannot_work_is_refused_by_its_cause(files, settings, flags, cause):
    with pytest.raises(BadInput) as refusal:
        namespace_reached(kubeconfig=str(files("config", **settings)), **flags)
    assert cause in str(refusal.value) and TOKEN not in str(refusal.value)


def test_the_commands_errors_never_quote_a_token(files, ballast, tmp_path):
    broken = tmp_path / "broken"
    broken.write_text(f'users:\n- name: a\n  user: {{token: "{TOKEN}\n')
    closed = {"server": f"https://{LOOPBACK}:{free_port()}"}
    for path, code, cause in (
        (broken, 2, "cannot load credentials"),
        (tmp_path / "missing", 2, "there is no kubeconfig"),
        (files("wrong", user={"token": TOKEN}), 1, "401 Unauthorized"),
        (files("closed", user={"token": TOKEN}, cluster=closed), 1, "failed"),
    ):
        result = ballast("status", "--kubeconfig", path, code=code)
        assert cause in result.err and result.err.count("\n") == 1
        assert TOKEN not in result.err + result.out


def run(program, path, **variables):
    """Ask the API server something that needs a login. Returns why that failed, or nothing."""
    command = [binary("kubectl"), "get", "--raw", "/api"]
    if program == "ballast":
        command = [*BALLAST, "snapshot", "--shards=1"]
    env = environment(path) | variables
    done = subprocess.run(command, env=env, input="", capture_output=True, text=True)
    return (done.stderr or "it failed") if done.returncode else ""


def plugin(folder, token, **settings):
    """A user whose login plugin keeps what it is told in the file `told`."""
    answer = {"apiVersion": EXEC_VERSION, "kind": "ExecCredential", "status": {"token": token}}
    script = 'printf %s "$KUBERNETES_EXEC_INFO" >"$TOLD"; printf %s "$0"'
    command = {"command": "sh", "args": ["-c", script, json.dumps(answer)]}
    env = [{"name": "TOLD", "value": str(folder / "told")}]
    how = {"apiVersion": EXEC_VERSION, "interactiveMode": "IfAvailable", "env": env}
    return {"exec": command | how | settings}


@pytest.mark.parametrize("program", ["kubectl", "ballast"])
def test_the_same_credential_wins_as_in_kubectl(plane, files, tmp_path, program):
    (tmp_path / "good").write_text(f"{plane.token}\n")
    (tmp_path / ".netrc").write_text("default login me password other\n")
    for user in (
        {"token": "stale", "tokenFile": "good"},
        {"token": plane.token, "tokenFile": "gone"},
        {"token": "", "tokenFile": "good", "client-certificate-data": None},
        {"token": plane.token} | plugin(tmp_path, "wrong"),
    ):
        assert not run(program, files("config", user=user)), user.keys()


@pytest.mark.parametrize("provide", [True, False])
def test_a_plugin_is_told_what_kubectl_tells_it(plane, files, tmp_path, provide):
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}
    cluster = {"server": plane.url, "certificate-authority": "ca.crt", "extensions": [extension]}
    user = plugin(tmp_path, plane.token, provideClusterInfo=provide)
    told = []
    for program in ("kubectl", "ballast"):
        assert not run(program, files("config", user=user, cluster=cluster))
        told.append(json.loads((tmp_path / "told").read_text()))
        (tmp_path / "told").unlink()
    assert told[0] == told[1] and ("cluster" in told[1]["spec"]) == provide


def test_an_expired_oidc_token_is_left_for_kubectl_to_renew(plane, argocd, files):
    account = argocd.create("serviceaccounts", {"metadata": {"name": "me"}})["metadata"]["name"]
    subject = f"--serviceaccount={argocd.namespace}:{account}"
    plane.run(
        "kubectl", "create", "clusterrolebinding", "me", "--clusterrole=cluster-admin", subject
    )
    fresh = plane.run("kubectl", "create", "token", account, namespace=argocd.namespace).stdout
    expired = "e30." + urlsafe_b64encode(b'{"exp": 1}').decode().rstrip("=") + ".e30"
    with Issuer(fresh.strip()) as issuer:
        settings = {"idp-issuer-url": issuer.url, "client-id": "a", "client-secret": "b"}
        settings |= {"id-token": expired, "refresh-token": TOKEN}
        path = files("config", user={"auth-provider": {"name": "oidc", "config": settings}})
        before = path.read_bytes()
        assert "Have kubectl renew it, with `kubectl version`" in run("ballast", path)
        assert not issuer.renewals and path.read_bytes() == before
        subprocess.run([binary("kubectl"), "version"], env=environment(path), check=True)
        assert not run("ballast", path) and issuer.renewals == 1


# Go does not count 0.0.0.0 as loopback, though that is where it leads.
@pytest.mark.parametrize(
    ("host", "no_proxy", "proxied"),
    [
        ("0.0.0.0", "", True),
        ("0.0.0.0", "example.invalid, 0.0.0.0/8", False),
        ("0.0.0.0", "0.0.0.0:{port}", False),
        ("0.0.0.0", "0.0.0.0:1,10.0.0.0/8,.0", True),
        (LOOPBACK, "", False),
        ("localhost", "", False),
    ],
)
def test_a_proxy_is_used_where_kubectl_uses_it(plane, files, host, no_proxy, proxied):
    trusted = {"certificate-authority": "ca.crt", "tls-server-name": "kubernetes"}
    path = files("config", cluster={"server": f"https://{host}:{plane.port}"} | trusted)
    for program in ("kubectl", "ballast"):
        with Tunnel(plane.port, login="me:p@ss") as proxy:
            address = f"me:p%40ss@{LOOPBACK}:{proxy.port}"
            failure = run(
                program, path, HTTPS_PROXY=address, NO_PROXY=no_proxy.format(port=plane.port)
            )
        assert (failure, bool(proxy.tunnels)) == ("", proxied), program


def test_a_proxy_that_refuses_is_named_without_its_password(plane, files):
    with Tunnel(plane.port, login="me:other") as proxy:
        address = f"{LOOPBACK}:{proxy.port}"
        cluster = {"server": plane.url, "proxy-url": f"http://me:{TOKEN}@{address}"}
        failure = run("ballast", files("config", cluster=cluster), NO_PROXY="*")
    assert f"through the proxy http://{address} failed (the proxy answered 407)" in failure
    assert TOKEN not in failure


@pytest.mark.parametrize("program", ["kubectl", "ballast"])
def test_a_kubeconfig_may_be_json_indented_with_tabs(files, program):
    path = files("config")
    path.write_text(json.dumps(yaml.safe_load(path.read_text()), indent="\t"))
    assert not run(program, path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("cluster: a", "cluster: b", "names the cluster 'b', which is not there"),
        ("clusters:", "\tclusters:", "line 2 is not valid YAML"),
    ],
)
def test_a_slip_in_editing_a_kubeconfig_is_named(files, old, new, cause):
    path = files("config")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(BadInput, match=cause):
        namespace_reached(kubeconfig=str(path))

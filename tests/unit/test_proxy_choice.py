"""Proxy variables mean what they mean to client-go. Nothing here connects."""

import asyncio

import pytest
from kubernetes.aio.config import incluster_config

from ballast.kube import config
from ballast.kube.config import proxy_for
from ballast.model.messages import BadInput

PROXY = "http://proxy.invalid:3128"


@pytest.mark.parametrize(
    ("server", "direct", "proxied"),
    [
        (
            "api.corp.invalid",
            "* corp.invalid .corp.invalid *.corp.invalid API.corp.invalid corp.invalid:443",
            ", . orp.invalid .api.corp.invalid corp.invalid:6443 10.0.0.0/8 https://corp.invalid",
        ),
        ("10.96.0.1:443", "10.96.0.1 10.96.0.1:443 10.96.0.9/12", "10.96.0.1:80 10.* .0.1 ::/0"),
        ("[fd00::1]:6443", "fd00::1 [fd00:0::1]:6443 fd00::/8", "[fd00::1]:443 0.0.0.0/0 fd00::/x"),
    ],
)
def test_no_proxy_takes_names_addresses_ports_and_ranges(server, direct, proxied):
    def chosen(entries):
        variables = ({"HTTPS_PROXY": PROXY, "no_proxy": f"x, {each} "} for each in entries.split())
        return {proxy_for(f"https://{server}", None, each) for each in variables}

    assert (chosen(direct), chosen(proxied)) == ({None}, {PROXY})


def test_upper_case_wins_and_each_scheme_has_its_own_variable():
    variables = {"HTTPS_PROXY": PROXY, "https_proxy": "other.invalid", "ALL_PROXY": "socks5://a"}
    assert proxy_for("https://api.invalid", None, variables) == PROXY
    assert proxy_for("http://api.invalid", None, variables) is None


def test_a_socks_proxy_is_refused_only_where_it_would_be_used():
    variables = {"HTTPS_PROXY": "socks5://proxy.invalid:1080"}
    assert proxy_for("https://[::1]:6443", None, variables) is None
    with pytest.raises(BadInput, match="HTTPS_PROXY names a SOCKS proxy"):
        proxy_for("https://api.invalid", None, variables)


@pytest.mark.parametrize(("no_proxy", "proxy"), [(".svc,10.96.0.0/12", None), (".svc", PROXY)])
def test_a_pod_follows_the_variables_injected_into_it(tmp_path, monkeypatch, no_proxy, proxy):
    (mounted := tmp_path / "mounted").write_text("argocd")
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(mounted))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(mounted))
    monkeypatch.setattr(config, "POD_NAMESPACE", mounted)
    variables = {"KUBERNETES_SERVICE_HOST": "10.96.0.1", "KUBERNETES_SERVICE_PORT": "443"}
    variables |= {"HOME": tmp_path, "KUBECONFIG": "", "HTTPS_PROXY": PROXY, "NO_PROXY": no_proxy}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    configuration, _ = asyncio.run(config.load(config.Access()))
    assert (configuration.host, configuration.proxy) == ("https://10.96.0.1:443", proxy)

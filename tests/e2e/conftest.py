"""Fixtures for tests against a real API server. A typical test:

    def test_a_new_cluster_gets_a_shard(argocd, start_operator):
        argocd.install(shards=3)
        argocd.set_policy()
        start_operator()
        argocd.add_cluster("prod", apps=5)
        eventually(lambda: argocd.shards()["prod"] in range(3))

`argocd` is a ballast.demo.argocd.ArgoCD. tests/support has waiting, proxy, rbac and peers.
"""

import itertools
import shutil
from contextlib import ExitStack
from functools import partial

import pytest

from ballast.demo.processes import BALLAST
from tests.support.argocd import ArgoCD
from tests.support.cli import run_ballast
from tests.support.control_plane import ControlPlane
from tests.support.kubelet import Kubelet
from tests.support.leaks import leaks
from tests.support.processes import Operator
from tests.support.proxy import Proxy
from tests.support.warm import WarmOperator

_serial = itertools.count()
_LOGGED = pytest.StashKey[list]()


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    """This pytest worker's control plane.

    A module that needs other flags or CRDs overrides this fixture, and the others follow.
    """
    folder = tmp_path_factory.mktemp("plane")
    with ControlPlane(folder) as running:
        yield running
    shutil.rmtree(folder / "etcd")


@pytest.fixture
def new_argocd(plane):
    """`new_argocd()` gives a stand-in Argo CD in one more namespace, named if you like."""
    made = []

    def make(namespace=""):
        made.append(ArgoCD(plane.api, namespace or f"argocd-{next(_serial)}"))
        return made[-1]

    yield make
    # These would show in a later test's cluster-wide watch, or wake its controller manager.
    for each in made:
        for plural in ("statefulsets", "deployments", "replicasets", "pods", "applications"):
            each.delete(plural)


@pytest.fixture
def argocd(new_argocd):
    """A stand-in Argo CD in a fresh, empty namespace: no workload and no policy yet."""
    return new_argocd()


@pytest.fixture
def kubeconfig(plane, argocd):
    """The administrator's kubeconfig, with the test's namespace as its default."""
    return plane.kubeconfig(argocd.namespace)


@pytest.fixture
def ballast(kubeconfig):
    """`ballast("status", "-o", "json").json()` runs the command in the test's namespace."""
    return partial(run_ballast, kubeconfig=kubeconfig)


@pytest.fixture
def kubectl(plane, argocd):
    """`kubectl("get", "shardpolicy")` returns what it prints. `plane.run` lets it fail."""

    def run(*args, stdin=""):
        done = plane.run("kubectl", *args, namespace=argocd.namespace, stdin=stdin)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def show_log(request):
    """`show_log(process)` adds that Process's log to the report if the test fails."""
    return request.node.stash.setdefault(_LOGGED, []).append


@pytest.fixture
def start_operator(argocd, kubeconfig, tmp_path, show_log):
    """`start_operator(*flags)` runs the real `ballast run`, and returns a launcher.Operator.

    It waits for `wait` to answer 200: "/healthz" unless you say "/readyz" or None. Every operator
    is killed after the test, which then fails if the marker credential is in a log.
    """
    started = []

    def start(
        *flags, kubeconfig=kubeconfig, namespace="", wait="/healthz", program=BALLAST, env=None
    ):
        log_file = tmp_path / f"operator-{len(started)}.log"
        launch = WarmOperator if program is BALLAST and not env else Operator
        operator = launch(namespace or argocd.namespace, kubeconfig, log_file, flags, program, env)
        started.append(operator)
        show_log(operator)
        return operator.wait_for(wait) if wait else operator

    yield start
    for operator in started:
        operator.kill()
    for operator in started:
        assert not leaks(operator.log()), f"{operator.log_file} holds a credential"


@pytest.fixture
def new_proxy(plane, argocd):
    """`new_proxy(token="")` gives one more faulting proxy, such as one for each replica."""
    with ExitStack() as proxies:
        yield lambda token="": proxies.enter_context(Proxy(plane, argocd.namespace, token))


@pytest.fixture
def proxy(new_proxy):
    """A faulting proxy. Use it as `start_operator(kubeconfig=proxy.kubeconfig)`."""
    return new_proxy()


@pytest.fixture
def kubelet(plane, argocd):
    """The real kube-controller-manager, and a stand-in kubelet that readies the Pods it makes.

    Use it with `argocd.install(shards, pods=False)`.
    """
    with plane.controller_manager(), Kubelet(argocd) as running:
        yield running


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for process in item.stash.get(_LOGGED, []):
            ending = "\n".join(process.log().splitlines()[-60:])
            report.sections.append((str(process.log_file), ending))
    return report

"""Fixtures for tests against a real API server. A typical test:

    def test_a_new_cluster_gets_a_shard(argocd, start_operator):
        argocd.install(shards=3)
        argocd.set_policy()
        start_operator()
        argocd.add_cluster("prod", apps=5)
        eventually(lambda: argocd.shards()["prod"] in range(3))

`argocd` is a tests.support.argocd.ArgoCD. See also waiting, proxy, rbac and peers in that package.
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
    """`new_argocd()` returns a stand-in Argo CD in another namespace, whose name may be given."""
    made = []

    def make(namespace=""):
        made.append(ArgoCD(plane.api, namespace or f"argocd-{next(_serial)}"))
        return made[-1]

    yield make
    # Objects left behind would show in a later test's cluster-wide watch, or wake its
    # kube-controller-manager.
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
    """`kubectl("get", "shardpolicy")` returns the output. To allow a failure, use `plane.run`."""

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
    """`start_operator(*flags)` runs the real `ballast run`, and returns its Operator.

    It waits until the path `wait` answers with status 200, unless that is None. Every operator is
    killed after the test, which then fails if the marker credential is in a log.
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
    """`new_proxy(token="")` returns another `proxy`, for a test that needs one per replica."""
    with ExitStack() as proxies:
        yield lambda token="": proxies.enter_context(Proxy(plane, argocd.namespace, token))


@pytest.fixture
def proxy(new_proxy):
    """A proxy to the API server that can inject faults.

    Use it as `start_operator(kubeconfig=proxy.kubeconfig)`.
    """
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
    """Add the end of each log given to `show_log` to the report of a failure."""
    report = yield
    if report.failed:
        for process in item.stash.get(_LOGGED, []):
            ending = "\n".join(process.log().splitlines()[-60:])
            report.sections.append((str(process.log_file), ending))
    return report

"""`ballast doctor` on a live cluster. test_doctor_fixes.py runs the commands that it prints."""

import pytest

from tests.support.control_plane import ControlPlane
from tests.support.doctor import READER, findings
from tests.support.rbac import token_with
from tests.support.waiting import eventually


def test_it_needs_no_right_to_write(plane, argocd):
    argocd.install(2)
    reader = plane.kubeconfig(argocd.namespace, token_with(argocd, READER))
    assert findings(reader, code=0).keys() == {"MetricsUnreachable"}


class TestOnItsOwnApiServer:
    @pytest.fixture
    def plane(self, tmp_path):
        with ControlPlane(tmp_path / "plane") as running:
            yield running

    def test_it_needs_no_right_to_policies_before_their_crd_exists(self, plane, argocd, kubectl):
        argocd.install(2)
        limited = plane.kubeconfig(argocd.namespace, token_with(argocd, READER[:-1]))
        assert "Forbidden" in findings(limited, code=1)
        kubectl("delete", "crd", "shardpolicies.ballast.dev")
        eventually(lambda: "Forbidden" not in findings(limited))

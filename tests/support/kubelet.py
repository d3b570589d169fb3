"""A stand-in kubelet, for Pods that the real kube-controller-manager makes."""

import threading
from contextlib import suppress

import urllib3

from ballast.demo.api import RequestFailed
from ballast.demo.argocd import pod_ip
from tests.support.manifests import pod_status

_POLL_SECONDS = 0.2


class Kubelet:
    """Inside its `with` block, every new Pod of the namespace soon turns running and ready.

    A Pod whose name is in `held` stays Pending, and so holds up a rollout, until it is taken out.
    """

    def __init__(self, home):
        self.held = set()
        self._home = home
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()

    def _run(self):
        while not self._stopping.wait(_POLL_SECONDS):
            # A Pod may go, or the API server restart, at any time; the next round catches up.
            with suppress(RequestFailed, urllib3.exceptions.HTTPError):
                for pod in self._home.items("pods", fieldSelector="status.phase=Pending"):
                    if pod["metadata"]["name"] not in self.held:
                        self._start(pod)

    def _start(self, pod):
        metadata = pod["metadata"]
        ip = pod_ip(int(metadata.get("labels", {}).get("apps.kubernetes.io/pod-index", 0)))
        change = {"metadata": {"uid": metadata["uid"]}, "status": pod_status(pod, ip)}
        self._home.patch("pods", f"{metadata['name']}/status", change)

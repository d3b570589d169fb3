"""A stand-in kubelet, for Pods that the real kube-controller-manager makes."""

import threading
from contextlib import suppress
from typing import Self

import urllib3

from ballast.demo.api import Json, Namespace, RequestFailed
from ballast.demo.controller import pod_ip
from ballast.demo.manifests import pod_status


class Kubelet:
    """Inside its `with` block, every new Pod of the namespace soon turns running and ready.

    A Pod whose name is in `held` stays Pending, and so holds up a rollout, until it is taken out.
    """

    def __init__(self, home: Namespace, interval: float = 0.2) -> None:
        self.held: set[str] = set()
        self.interval = interval
        self._home = home
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping.wait(self.interval):
            # A Pod may go, or the API server restart, at any time; the next round catches up.
            with suppress(RequestFailed, urllib3.exceptions.HTTPError):
                for pod in self._home.items("pods", fieldSelector="status.phase=Pending"):
                    if pod["metadata"]["name"] not in self.held:
                        self._start(pod)

    def _start(self, pod: Json) -> None:
        metadata = pod["metadata"]
        ip = pod_ip(int(metadata.get("labels", {}).get("apps.kubernetes.io/pod-index", 0)))
        change = {"metadata": {"uid": metadata["uid"]}, "status": pod_status(pod, ip)}
        self._home.patch("pods", f"{metadata['name']}/status", change)

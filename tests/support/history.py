"""Every change of the controller, its Pods and the cluster Secrets, in etcd's own order."""

import json
import threading
from base64 import b64decode

import urllib3

from ballast.model.names import REPLICAS_VARIABLE
from tests.support.resizing import assert_one_owner
from tests.support.waiting import eventually
from tests.support.world import CONTROLLER

PLURALS = ("statefulsets", "pods", "secrets")


def _version(item):
    return int(item["metadata"]["resourceVersion"])


def _count(pod_spec):
    env = {each["name"]: each.get("value") for each in pod_spec["containers"][0]["env"]}
    return int(env[REPLICAS_VARIABLE])


class History:
    """Watches from now on. Start it while nothing changes."""

    def __init__(self, plane, argocd):
        self._argocd, self._start, self._events = argocd, {}, []
        pool = urllib3.PoolManager(ca_certs=str(plane.certificate), maxsize=3, retries=False)
        self._streams = []
        for plural in PLURALS:
            listed = argocd.api.get(argocd.path(plural))
            self._start[plural] = {item["metadata"]["name"]: item for item in listed["items"]}
            url = f"{plane.url}{argocd.path(plural)}?watch=1&resourceVersion={_version(listed)}"
            headers = {"Authorization": f"Bearer {plane.token}"}
            stream = pool.request("GET", url, headers=headers, preload_content=False)
            self._streams.append(stream)
            threading.Thread(target=self._record, args=(plural, stream), daemon=True).start()

    def _record(self, plural, stream):
        try:
            for event in map(json.loads, stream):
                self._events.append((plural, event["type"], event["object"]))
        except (urllib3.exceptions.HTTPError, OSError, ValueError):
            pass  # A watch that ends early leaves `verify` behind the server, and so fails it.

    def close(self):
        for stream in self._streams:
            stream.shutdown()

    def _states(self):
        state = {plural: dict(items) for plural, items in self._start.items()}
        yield state
        for plural, kind, item in sorted(self._events, key=lambda event: _version(event[2])):
            state[plural][item["metadata"]["name"]] = item
            if kind == "DELETED":
                del state[plural][item["metadata"]["name"]]
            yield state

    def _caught_up(self):
        *_, last = self._states()
        return all(
            set(map(_version, last[plural].values()))
            == set(map(_version, self._argocd.items(plural)))
            for plural in PLURALS
        )

    def verify(self, ceiling=0):
        """Checks the owners after each change. Returns the replica counts in their order."""
        eventually(self._caught_up)
        counts = []
        for state in self._states():
            (spec,) = (workload["spec"] for workload in state["statefulsets"].values())
            believed = {
                int(name.rpartition("-")[2]): _count(pod["spec"])
                for name, pod in state["pods"].items()
                if name.startswith(CONTROLLER)
            }
            secrets = {
                name: (b64decode(s["data"].get("shard", "")).decode() or None, s["metadata"]["uid"])
                for name, s in state["secrets"].items()
                if "server" in s["data"]
            }
            variable = _count(spec["template"]["spec"])
            assert variable in (spec["replicas"], ceiling)
            assert_one_owner(believed, spec["replicas"], variable, secrets)
            if counts[-1:] != [spec["replicas"]]:
                counts.append(spec["replicas"])
        return counts

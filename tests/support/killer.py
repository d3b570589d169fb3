"""Kills the real operator at each step of a resize."""

from ballast.model.stored import STATE
from tests.support.proxy import WRITES


class Killer:
    """Kills the operator at each new kind of write: once it has landed, before the answer."""

    def __init__(self, proxy, start):
        self.steps, self._stage, self._start = [], "start", start
        proxy.after(self._written, WRITES, "/ballast-state|/secrets/|/statefulsets/", times=None)
        self.operator = start()

    def _written(self, request):
        if request.status >= 300:
            return
        step = request.path.split("/")[-2]
        if step == "configmaps":
            body = request.json()
            if not (resize := STATE.decode(body["data"] | body["binaryData"]).resize):
                return
            step = self._stage = f"{resize.phase} {resize.to}"
        else:
            step = f"{step} after {self._stage}"
        if step not in self.steps:
            self.steps.append(step)
            self.operator.kill()

    def revive(self):
        if not self.operator.running:
            self.operator = self._start()

"""Notices an installed CRD that is older than this release.

Helm never upgrades a CRD, and the API server silently drops the fields that the old one lacks. It
hides them on every read, and the next write of the policy or of its status removes them for good.
"""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec

from ballast.kube.api import Api, ApiError
from ballast.kube.tasks import sleep_unless
from ballast.model.messages import some
from ballast.model.names import API_VERSION, GROUP, VERSION
from ballast.model.objects import Ref
from ballast.model.problems import Cause, Problem
from ballast.views.crd import missing_fields

_SCHEMA_NAME = ".".join([*reversed(GROUP.split(".")), VERSION, "ShardPolicy"])
# The time between checks. A check that fails is repeated as soon as for an outdated CRD.
_WHILE_CURRENT_SECONDS = 600
_WHILE_OUTDATED_SECONDS = 10


async def outdated_crd(api: Api) -> tuple[Problem, ...]:
    """Return one problem if the installed CRD lacks fields of this release, or else none."""
    # Anyone may read the OpenAPI document. Reading the CRD would take a ClusterRole.
    document = msgspec.json.decode(await api.get(f"/openapi/v3/apis/{API_VERSION}"))
    if not (missing := missing_fields(document["components"]["schemas"][_SCHEMA_NAME])):
        return ()
    message = (
        f"it is out of date, and drops {some(missing)}, so Ballast writes no status, and "
        "neither resizes nor rebalances. Run `ballast crd | kubectl apply --server-side "
        "--force-conflicts -f -`."
    )
    about = Ref("CustomResourceDefinition", f"shardpolicies.{GROUP}")
    return (Problem(Cause.OUTDATED_CRD, about, message),)


class CrdCheck:
    """Keeps `problems` up to date, and calls `on_change` when they change or a doubt ends."""

    def __init__(self, api: Api, on_change: Callable[[], None]) -> None:
        self._api = api
        self._on_change = on_change
        self._again = asyncio.Event()
        self.problems: tuple[Problem, ...] = ()
        # The CRD may have changed since it was last checked.
        self.in_doubt = True

    def doubt(self) -> None:
        """Have the CRD checked at once."""
        self.in_doubt = True
        self._again.set()

    async def run(self) -> None:
        """Check the CRD from time to time, until cancelled."""
        while True:
            self._again.clear()
            pause = _WHILE_OUTDATED_SECONDS
            with contextlib.suppress(ApiError, KeyError, msgspec.DecodeError):
                if (problems := await outdated_crd(self._api)) != self.problems:
                    self.problems = problems
                    self._on_change()
                pause = _WHILE_OUTDATED_SECONDS if problems else _WHILE_CURRENT_SECONDS
            if self.in_doubt and not self._again.is_set():
                self.in_doubt = False
                self._on_change()
            await sleep_unless(self._again, pause)

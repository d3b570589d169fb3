"""Notices an installed CRD that is older than this release: Helm never upgrades one."""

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

SCHEMA = ".".join([*reversed(GROUP.split(".")), VERSION, "ShardPolicy"])
WHILE_CURRENT_SECONDS = 600
WHILE_OUTDATED_SECONDS = 10


async def outdated_crd(api: Api) -> tuple[Problem, ...]:
    # Anyone may read the OpenAPI document. Reading the CRD would take a ClusterRole.
    document = msgspec.json.decode(await api.get(f"/openapi/v3/apis/{API_VERSION}"))
    if not (missing := missing_fields(document["components"]["schemas"][SCHEMA])):
        return ()
    message = (
        f"it is out of date, and drops {some(missing)}. Helm does not upgrade CRDs: run "
        "`ballast crd | kubectl apply --server-side --force-conflicts -f -`, then apply the "
        "ShardPolicy again."
    )
    about = Ref("CustomResourceDefinition", f"shardpolicies.{GROUP}")
    return (Problem(Cause.OUTDATED_CRD, about, message),)


class CrdCheck:
    def __init__(self, api: Api, on_change: Callable[[], None]) -> None:
        self._api, self._on_change = api, on_change
        self.again = asyncio.Event()
        self.problems: tuple[Problem, ...] = ()

    async def run(self) -> None:
        while True:
            self.again.clear()
            pause = WHILE_OUTDATED_SECONDS
            with contextlib.suppress(ApiError, KeyError, msgspec.DecodeError):
                if (problems := await outdated_crd(self._api)) != self.problems:
                    self.problems = problems
                    self._on_change()
                pause = WHILE_OUTDATED_SECONDS if problems else WHILE_CURRENT_SECONDS
            await sleep_unless(self.again, pause)

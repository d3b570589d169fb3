"""`ballast override`, which lists, sets and clears settings that expire.

Overrides are stored in the ConfigMap ballast-overrides, where the operator reads them. Values are
checked here with the operator's own parsers, so that a mistake is reported to whoever made it.
"""

import time
from collections.abc import Collection, Sequence
from typing import Annotated

from typer import Argument, Option

from ballast.cli import live
from ballast.cli.options import Output, OutputFormat, seconds_of, show, tell
from ballast.decide.settings import (
    MAX_OVERRIDE_DAYS,
    PARSERS,
    BadSetting,
    is_too_long,
    nearest_key,
    parse,
)
from ballast.discovery.configmaps import with_masked_servers
from ballast.discovery.credentials import with_stand_ins
from ballast.kube.api import Api
from ballast.model.messages import BadInput, BallastError, quoted, timestamp
from ballast.model.names import PREFIX
from ballast.model.policy import PolicySpec
from ballast.model.report import ClusterReport, Report, Restriction
from ballast.model.settings import Override
from ballast.model.stored import OVERRIDES
from ballast.views.report import HOLD_EXPLANATIONS
from ballast.views.text import table

_MAX_REASON_LENGTH = 200


def assignments(words: Sequence[str], spec: PolicySpec, shards: int, end: float) -> dict[str, str]:
    """Check words of the form KEY=VALUE, and return each value's text by its key.

    The bare word `hold` stands for a hold until the time `end`.
    """
    values: dict[str, str] = {}
    for word in words:
        key, equals, text = word.partition("=")
        key = key.strip().lower().removeprefix(PREFIX)
        if key == "hold" and not equals:
            key = "hold-until"
            text = timestamp(end)
        elif key not in PARSERS:
            raise BadInput(f"{quoted(key)} is no setting. Did you mean {nearest_key(key)}=VALUE?")
        elif not equals:
            raise BadInput(f"{key} has no value. Write {key}=VALUE, without spaces.")
        if key in values:
            raise BadInput(f"{key} is given twice. Give it once.")
        try:
            value = parse(key, text, spec.discovery.parameters)
            pin_too_high = key == "pin" and value >= shards
            if pin_too_high or (key == "allowed-shards" and value[0] >= shards):
                raise BadSetting(f"name a shard from 0 to {shards - 1}")
        except BadSetting as remedy:
            raise BadInput(f"{key} is {quoted(text)}: {remedy}.") from None
        values[key] = text.strip()
    return values


def _in_force(stored: Sequence[Override] | None, now: float) -> list[Override]:
    """Return the overrides that have not expired, and do not last longer than is allowed."""
    overrides = with_masked_servers(stored or ())
    return [each for each in overrides if each.expires_at > now and not is_too_long(each, now)]


def _caveat(cluster: ClusterReport, keys: Collection[str], spec: PolicySpec, report: Report) -> str:
    """Say why the overrides of `keys` will not do what their author expects, or return ""."""
    enabling = cluster.hold is Restriction.UNMANAGED and "enabled" in keys
    if report.stale_cause:
        return f"warning: {report.staleness}"
    if report.stale:
        return "No operator is running, so nothing changes until one is."
    if not spec.writes:
        return "The policy is suspended or in Observe mode, so nothing moves."
    if cluster.hold and (cluster.hold.unwritable or cluster.hold.hand_set) and not enabling:
        hint = " `ballast explain` says how to end that." if cluster.problems else ""
        return f"Ballast will not move {cluster.name}: {HOLD_EXPLANATIONS[cluster.hold]}.{hint}"
    return ""


def _table(overrides: Sequence[Override]) -> str:
    rows = [[o.server, o.key, o.value, timestamp(o.expires_at), o.reason] for o in overrides]
    header = ["SERVER", "SETTING", "VALUE", "EXPIRES", "REASON"]
    return table(header, rows) if rows else "No overrides are in force."


async def override(
    api: Api,
    cluster: Annotated[
        str | None, Argument(help="A cluster's name, server or Secret. None lists them all.")
    ] = None,
    settings: Annotated[
        list[str] | None, Argument(help="KEY=VALUE, as in the annotations, or `hold`.")
    ] = None,
    output: Output = OutputFormat.TABLE,
    duration: Annotated[str, Option("--for", help="When it expires.", metavar="TIME")] = "1h",
    reason: Annotated[str, Option(help="Why, for whoever reads `explain`.")] = "",
    clear: Annotated[bool, Option("--clear", help="Remove its overrides.")] = False,
) -> None:
    """Override a cluster's settings for a while, without editing its Secret."""
    if clear and (cluster is None or settings):
        raise BadInput("--clear takes a cluster and no settings.")
    if len(reason) > _MAX_REASON_LENGTH:
        raise BadInput(f"--reason is too long. Write at most {_MAX_REASON_LENGTH} characters.")
    now = time.time()
    end = round(now + seconds_of(duration, "--for", MAX_OVERRIDE_DAYS))

    spec = await live.read_spec(api)
    if settings and not spec.discovery.allow_overrides:
        raise BallastError("overrides are off. Set spec.discovery.allowOverrides in the policy.")
    server = None
    if cluster is not None:
        report = await live.read_plan(api)
        found = live.find_cluster(report, cluster)
        server = found.server
    if server and (settings or clear):
        values = assignments(settings or (), spec, len(report.shards), end)
        added = [Override(server, key, text, end, reason) for key, text in values.items()]

        def stays(old: Override) -> bool:
            # An earlier release stored a digest where the server now has a stand-in.
            servers = (with_stand_ins(old.server, each) for each in found.secrets or [""])
            return server not in servers or not (clear or old.key in values)

        await live.update_stored(
            api, OVERRIDES, lambda before: (*filter(stays, _in_force(before, now)), *added)
        )
        if values and (caveat := _caveat(found, values, spec, report)):
            tell(caveat)
    stored, _ = await live.read_stored(api, OVERRIDES)
    listed = [each for each in _in_force(stored, now) if server in (None, each.server)]
    if listed and not spec.discovery.allow_overrides:
        tell("These are ignored, since spec.discovery.allowOverrides is off in the policy.")
    show(output, {"overrides": listed}, lambda: _table(listed))

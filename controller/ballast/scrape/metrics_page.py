"""The few series of a controller pod's /metrics that tell of load and ownership."""

import re
from collections import defaultdict

from ballast.discovery.wire import server_url
from ballast.model.health import Sample

# No count or total is this large, and sums of larger ones could overflow.
LARGEST = 1e15
_TEXT = rb'(?:[^"\\\n]++|\\.)*+'
# A page has a line for every Application. A general parser would build all their labels.
_SERIES = re.compile(
    rb"^argocd_(app_info|app_reconcile_sum|cluster_api_resource_objects"
    rb"|cluster_cache_age_seconds|cluster_connection_status)"
    rb'\{(?:(?!(?:dest_)?server=)\w++="%b",)*+(?:dest_)?server="(%b)"[^\n]*\} (\S+)'
    % (_TEXT, _TEXT),
    re.MULTILINE,
)
_ESCAPE = re.compile(rb'\\(["\\])')


def read_page(page: bytes) -> Sample:
    sums: dict[bytes, dict[bytes, float]] = defaultdict(lambda: defaultdict(float))
    for series in _SERIES.finditer(page):
        name, server, text = series.groups()
        try:
            value = float(text)
        except ValueError:
            continue
        # An invalid destination has no server. A cache's age is -1 until it has been filled.
        if server and 0 <= value < LARGEST:
            sums[name][server] += value

    def of(name: bytes) -> dict[str, float]:
        by_url: dict[str, float] = defaultdict(float)
        for label, value in sums[name].items():
            by_url[server_url(_ESCAPE.sub(rb"\1", label).decode(errors="replace"))] += value
        return dict(by_url)

    # A cache that failed to fill has an age too, and only some of its objects.
    unreachable = {server for server, up in of(b"cluster_connection_status").items() if not up}
    return Sample(
        objects=of(b"cluster_api_resource_objects"),
        reconcile_totals=of(b"app_reconcile_sum"),
        claimed=frozenset(of(b"app_info")),
        cached=frozenset(of(b"cluster_cache_age_seconds").keys() - unreachable),
    )

"""The few series of a controller pod's /metrics that tell of load and ownership."""

import re
from collections import defaultdict

from ballast.discovery.wire import server_url
from ballast.model.health import Sample

# No count or total is this large, and sums of larger ones could overflow.
LARGEST = 1e15
_NAME = (
    rb"^argocd_(app_info|app_reconcile_sum|cluster_api_resource_objects"
    rb"|cluster_cache_age_seconds|cluster_connection_status)\{"
)
# A page has a line for every Application. A general parser would build all their labels.
# No quantifier is possessive, since Python 3.11.2 gets those wrong.
_SERIES = re.compile(
    _NAME + rb'(?:\w+="[^"\n]*",){0,100}?(?:dest_)?server="([^"\n]*)"[^\n]*\} (\S+)', re.MULTILINE
)
_ANY_SERIES = re.compile(rb"^[a-z]+_[\w:]*(?:\{[^\n]*\})? (?:[-+0-9]|NaN)", re.MULTILINE)


def _masked(page: bytes) -> bytes:
    """With bytes that UTF-8 never uses for its escapes, so that every quote ends a value."""
    return page.replace(rb"\\", b"\xfe").replace(rb"\"", b"\xff")


def _unmasked(label: bytes) -> str:
    text = label.replace(rb"\n", b"\n").replace(b"\xfe", b"\\").replace(b"\xff", b'"')
    return text.decode(errors="replace")


def page_defect(page: bytes) -> str:
    """Why a page is no evidence. A pod that has no clusters still has Go's own series."""
    if not _ANY_SERIES.search(page):
        return "the page holds no metrics"
    if re.search(_NAME, page, re.MULTILINE) and not _SERIES.search(_masked(page)):
        return "the page's argocd_ series cannot be read"
    return ""


def read_page(page: bytes) -> Sample:
    sums: dict[bytes, dict[bytes, float]] = defaultdict(lambda: defaultdict(float))
    for series in _SERIES.finditer(_masked(page)):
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
            by_url[server_url(_unmasked(label))] += value
        return dict(by_url)

    # A cache that failed to fill has an age too, and only some of its objects.
    unreachable = {server for server, up in of(b"cluster_connection_status").items() if not up}
    return Sample(
        objects=of(b"cluster_api_resource_objects"),
        reconcile_totals=of(b"app_reconcile_sum"),
        claimed=frozenset(of(b"app_info")),
        cached=frozenset(of(b"cluster_cache_age_seconds").keys() - unreachable),
    )

"""The few series of a controller pod's /metrics that tell of load, memory and ownership."""

import re
from collections import defaultdict
from collections.abc import Mapping

from ballast.discovery.wire import server_url
from ballast.model.health import Sample
from ballast.model.memory import MIB, Costs

# No count or total is this large, and sums of larger ones could overflow.
LARGEST = 1e15
_NAME = (
    rb"^argocd_(app_info|app_reconcile_sum|cluster_api_resource(?:_object)?s"
    rb"|cluster_cache_age_seconds|cluster_connection_status)\{"
)
# A page has a line for every Application. A general parser would build all their labels.
# No quantifier is possessive, since Python 3.11.2 gets those wrong.
_SERIES = re.compile(
    _NAME + rb'(?:\w+="[^"\n]*",){0,100}?(?:dest_)?server="([^"\n]*)"[^\n]*\} (\S+)', re.MULTILINE
)
_PROCESS = re.compile(
    rb"\n(process_resident_memory|go_memstats_(?:next_gc|heap_sys|heap_released))"
    rb"_bytes ([0-9]+(?:\.[0-9]+)?(?:e\+?[0-9]{1,2})?)(?!\S)"
)
_QUEUE = re.compile(
    rb'\nworkqueue_depth\{[^\n]{0,200}?name="app_(?:reconciliation|operation_processing)_queue"'
    rb"[^\n]{0,200}?\} ([0-9]{1,15})(?!\S)"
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


def _memory_mib(found: Mapping[str, float]) -> float | None:
    """What lies above the heap's next goal is garbage that Go will give back."""
    if not 0 < (resident := found.get("process_resident_memory", 0)) < LARGEST:
        return None
    goal = found.get("go_memstats_next_gc", 0)
    held = found.get("go_memstats_heap_sys", 0) - found.get("go_memstats_heap_released", 0)
    outside = resident - held if 0 < held < resident else Costs().base * MIB
    return min(resident, outside + goal if goal else resident) / MIB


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
    ages = of(b"cluster_cache_age_seconds")
    process = {name.decode(): float(text) for name, text in _PROCESS.findall(b"\n" + page)}
    memory, depths = _memory_mib(process), _QUEUE.findall(page)
    return Sample(
        objects=of(b"cluster_api_resource_objects"),
        reconcile_totals=of(b"app_reconcile_sum"),
        claimed=frozenset(of(b"app_info")),
        cached=frozenset(ages.keys() - unreachable),
        unreachable=frozenset(unreachable),
        kinds=of(b"cluster_api_resources"),
        cache_ages=ages,
        memory_mib=memory,
        resident_mib=memory and process["process_resident_memory"] / MIB,
        queued=sum(map(int, depths)) if depths else None,
    )

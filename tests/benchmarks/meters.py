"""What a process has used, read from outside it (Linux only), and how figures are printed."""

import math
import re
import statistics
import time
from collections import Counter
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from ballast.demo.processes import answers
from ballast.operator.publisher import LONGEST_REST_SECONDS
from ballast.operator.wakeup import UNHURRIED_SECONDS

WRITES = ("POST", "PUT", "PATCH", "APPLY", "DELETE")


def cpu_seconds(process):
    """User and system time of all its threads, to the nanosecond."""
    # The clock that clock_getcpuclockid(3) gives, which Python does not wrap.
    return time.clock_gettime(~process.pid << 3 | 2)


def cpu_after_imports(process):
    return cpu_seconds(process) - float(re.search(r"imported (\S+)", process.log())[1])


def _megabytes(process, field):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) * 1024 / 1e6


def peak_mb(process):
    return _megabytes(process, "VmHWM")


def resident_mb(process):
    return _megabytes(process, "VmRSS")


def until_quiet(process):
    """Return after half a second in which it used under 2% of a core."""
    for _ in range(1200):
        before = cpu_seconds(process)
        time.sleep(0.5)
        if cpu_seconds(process) - before < 0.01:
            return
    raise TimeoutError(f"{process.log_file} never came to rest")


def until_at_rest(operator):
    """Return once it is quiet, and has also done what its loop and its publisher had put off."""
    until_quiet(operator)
    time.sleep(UNHURRIED_SECONDS + LONGEST_REST_SECONDS)
    until_quiet(operator)


def until_synced(operator):
    """It has listed everything, planned, and compared what it publishes with what is there."""

    def ready():
        # Seldom, since answering counts towards its CPU.
        time.sleep(0.9)
        return answers(f"{operator.url}/readyz")

    operator.wait_until(ready, "/readyz", 900)
    until_quiet(operator)


def plans(operator):
    return int(operator.metric("ballast_loop_duration_seconds_count"))


def until_counted(operator, apps):
    def counted():
        time.sleep(0.4)
        return operator.metric("ballast_shard_applications") == apps

    operator.wait_until(counted, f"{apps} Applications", 300)


def writes(plane):
    """Write requests so far by resource, as the API server counts them. Leases are left out."""
    page = plane.api.request("GET", "/metrics").decode().splitlines(keepends=True)
    lines = "".join(line for line in page if line.startswith("apiserver_request_total"))
    counts = Counter()
    for family in text_string_to_metric_families(lines):
        for sample in family.samples:
            if sample.labels["verb"] in WRITES and sample.labels["resource"] != "leases":
                counts[sample.labels["resource"]] += int(sample.value)
    return counts


def percentile(values, percent):
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def spread(values, unit, digits=2):
    """The median, and the least and the most."""
    median, least, most = (f"{f(values):,.{digits}f}" for f in (statistics.median, min, max))
    return f"{median} {unit} ({least} to {most})"


missed = []


def show(measure, figure, goal="", met=None):
    if goal and not met:
        missed.append(measure)
    verdict = f"  [{goal}: {'met' if met else 'MISSED'}]" if goal else ""
    print(f"  {measure:<52}{figure}{verdict}", flush=True)

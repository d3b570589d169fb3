"""`make bench` runs every part; `make bench ARGS="latency idle --runs 1"` runs some."""

import argparse
import statistics
import sys

from tests.benchmarks import (
    comparison,
    core,
    fleet,
    measured,
    planner,
    real_memory,
    response,
    scale,
    sharing,
    soak,
    takeover,
)
from tests.benchmarks.meters import missed, show

ON_STANDARD = {
    "comparison": comparison.measure,
    "idle": response.idle,
    "latency": response.latency,
    "burst": response.burst,
    "measured": measured.measure,
}
ON_LARGE = {
    "disturbances": scale.disturbances,
    "large-idle": response.idle,
    "large-latency": response.latency_with_entries,
    "large-burst": response.burst,
    "large-measured": measured.measure,
    # Last, since it leaves the fleet changed.
    "soak": soak.measure,
}
PARTS = [
    "planner",
    "core",
    "takeover",
    *ON_STANDARD,
    "tenth-latency",
    "scale",
    *ON_LARGE,
    "sidecar",
    "real-memory",
    "real-sharing",
]


def run(parts, options, on):
    for name, part in parts.items():
        if name in options.parts:
            part(on, options)


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--runs", type=int, default=3, choices=range(1, 11), metavar="1..10")
    parser.add_argument(
        "--soak-minutes", type=int, default=20, choices=range(1, 121), metavar="1..120"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(unknown)}. Choose from {', '.join(PARTS)}.")
    wanted = set(options.parts)

    if "planner" in wanted:
        planner.main()
    if "core" in wanted:
        core.main(options)
    if "takeover" in wanted:
        takeover.main()
    if wanted & ON_STANDARD.keys():
        with fleet.running(fleet.STANDARD) as standard:
            run(ON_STANDARD, options, standard)
    if wanted & {"scale", "tenth-latency"}:
        with fleet.running(fleet.TENTH, scale.FLAGS) as tenth:
            if "scale" in wanted:
                base = statistics.median(scale.sync(tenth, options))
            run({"tenth-latency": response.latency}, options, tenth)
    if wanted & {"scale", *ON_LARGE}:
        with fleet.running(fleet.LARGE, scale.FLAGS) as large:
            if "scale" in wanted:
                times = statistics.median(scale.sync(large, options)) / base
                show("CPU beside that for a tenth", f"{times:.1f} times", "at most 12", times <= 12)
            run(ON_LARGE, options, large)
    if "real-memory" in wanted:
        real_memory.main()
    if "sidecar" in wanted:
        sharing.sidecar()
    if "real-sharing" in wanted:
        sharing.real_pods()
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}")


main()

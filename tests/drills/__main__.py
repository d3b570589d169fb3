"""Stages incidents on a throwaway Kubernetes. docs/internals/development.md has an example."""

import argparse
import sys
import time

from tests.benchmarks.meters import missed
from tests.drills import handovers, memory, top
from tests.drills.fleets import FLEETS
from tests.drills.stage import Stage

DRILLS = {
    "advice": memory.advice,
    "stock": memory.stock,
    "stuck-rollout": memory.stuck_rollout,
    "kill-loop": memory.kill_loop,
    "failover": memory.failover,
    "bad-cluster": memory.bad_cluster,
    "new-clusters": handovers.new_clusters,
    "drift": handovers.drift,
    "top": top.top,
}


def parse():
    parser = argparse.ArgumentParser(prog="make drills ARGS=", description=__doc__)
    add = parser.add_argument
    add("drills", nargs="*", default=list(DRILLS), metavar="DRILL", help=", ".join(DRILLS))
    add("--kubeconfig", required=True, help="of a cluster that may be wrecked. There is no default")
    add("--argo-cd-chart", required=True, help="the argo-cd chart, as helm takes it")
    add("--argo-cd-values", action="append", default=[], metavar="FILE", help="such as its images")
    add("--image", required=True, metavar="NAME:TAG", help="Ballast's, as the Nodes can get it")
    add("--fleet", action="append", choices=FLEETS, help="default: all")
    options = parser.parse_args()
    if unknown := set(options.drills) - DRILLS.keys():
        parser.error(f"no drill is named {', '.join(unknown)}. Choose from {', '.join(DRILLS)}.")
    return options


def run(stage, name):
    """One drill. If it cannot be finished, that is a miss, and the next one still runs."""
    print(f" {name}, at {time.strftime('%T')}", flush=True)
    try:
        DRILLS[name](stage)
    except (AssertionError, LookupError) as error:
        missed.append(name)
        print(f"  Not finished: {error!r}", *getattr(error, "__notes__", ()), flush=True)
    stage.uninstall_ballast()


def main():
    options = parse()
    for name in options.fleet or FLEETS:
        stage = Stage(options, FLEETS[name])
        if found := stage.occupants():
            sys.exit(
                f"This cluster has {', '.join(found[:3])}, so it may be in use. The drills install "
                "their own Argo CD, and delete it. Give them a new cluster."
            )
        print(f"\n{name}: {stage.fleet}", flush=True)
        try:
            stage.set_up()
            for drill in options.drills:
                run(stage, drill)
        finally:
            stage.clear_away()
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}")


main()

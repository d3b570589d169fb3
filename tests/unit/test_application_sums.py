"""The sums that are kept up as Applications change equal sums made from scratch."""

import random
from collections import defaultdict

from msgspec.structs import replace

from ballast.discovery.applications import AppIndex
from ballast.model.objects import App, Route, Tally, Traits


def random_app(chance, namespace):
    route = Route(namespace, chance.choice(["default", "web"]), chance.choice(["a", "b"]), "")
    created, reconciled, resources = (chance.randrange(4) for _ in range(3))
    traits = Traits(comparison_failed=chance.random() < 0.5, busy=chance.random() < 0.3)
    return App(route, "", created, reconciled, resources, traits)


def from_scratch(apps):
    groups = defaultdict(dict)
    for key, app in apps.items():
        at_home = app.route.namespace == "argocd"
        groups[replace(app.route, project="default") if at_home else app.route][key] = app
    return {route: summed(group) for route, group in groups.items()}


def summed(group):
    apps = group.values()
    cost = {
        key: (app.traits.busy, app.traits.comparison_failed, app.resources, key)
        for key, app in group.items()
    }
    return Tally(
        apps=len(apps),
        busy=sum(app.traits.busy for app in apps),
        resources=sum(app.resources for app in apps),
        reconciled_at=max(app.reconciled_at for app in apps),
        compared_at=max(0 if app.traits.comparison_failed else app.reconciled_at for app in apps),
        created_at=min(app.created_at for app in apps),
        examples=tuple(sorted(group, key=cost.get)[:3]),
        uncompared=sum(app.traits.comparison_failed or not app.reconciled_at for app in apps),
    )


def test_sums_follow_every_change_and_projects_matter_only_in_other_namespaces():
    chance, index, apps = random.Random(0), AppIndex("argocd"), {}
    for _ in range(1000):
        namespace = chance.choice(["argocd", "team"])
        key = f"{namespace}/{chance.randrange(12)}"
        app = random_app(chance, namespace) if chance.random() < 0.7 else None
        if key in apps and chance.random() < 0.5:
            app = replace(apps[key], reconciled_at=chance.randrange(9))
        index.put(key, app)
        before = apps.pop(key, None)
        if app:
            emptied = before and app.traits.comparison_failed and not app.resources
            apps[key] = replace(app, resources=before.resources) if emptied else app
        assert index.tallies() == from_scratch(apps)
        assert set(index) == set(apps)

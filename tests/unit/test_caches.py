"""Whatever is kept from one turn of the loop to the next saves time, and changes nothing."""

import random

import pytest

from ballast.discovery.routing import Router
from ballast.model.names import LOCAL_SERVER
from ballast.model.objects import ClusterSecret, Route, Tally
from ballast.model.snapshot import ArgoSettings
from ballast.planning.decide import decide
from ballast.views.configmaps import ListingMemo, published
from tests.support.eventful import Eventful
from tests.support.seeds import in_batches
from tests.support.world import World

HISTORIES_PER_BATCH = 25


class DoublingWorld(World):
    """Makes every decision twice: with all that earlier ones left, and with nothing."""

    def __init__(self, *args, **spec):
        super().__init__(*args, **spec)
        self.listings = ListingMemo()

    def decide(self):
        decision = super().decide()
        assert decision == decide(self.snapshot(), self.now)
        return decision

    def run(self, *args, **options):
        super().run(*args, **options)
        assert list(published(self.report, self.listings)) == list(published(self.report))


@in_batches(HISTORIES_PER_BATCH)
def test_a_cached_decision_and_its_configmaps_equal_those_made_from_nothing(seeds):
    for seed in seeds:
        history = Eventful(seed, DoublingWorld)
        try:
            history.play()
        except Exception as error:
            error.add_note(f"seed {seed}: {history.events}")
            raise


SERVERS = ["https://a", "https://b", "https://c ", LOCAL_SERVER]
NAMES = ["", "a", "b", "in-cluster", "https://a"]


def any_secret(chance, name):
    if chance.random() < 0.2:
        return ClusterSecret(name, name, defect="broken", ranked=chance.random() < 0.5)
    server, cluster_name = chance.choice(SERVERS), chance.choice(NAMES)
    return ClusterSecret(name, name, server, cluster_name, skipped=chance.random() < 0.2)


def any_route(chance):
    server = chance.choice([*SERVERS, "https://a/", "/", "", "", "", ""])
    name = chance.choice(NAMES) if not server or chance.random() < 0.1 else ""
    return Route(chance.choice(["argocd", "team", "other"]), chance.choice("pq"), server, name)


@pytest.mark.parametrize("local", [True, False])
def test_a_router_that_follows_changes_agrees_with_a_new_one(local):
    rules = "argocd", {"p": ("team",)}, ArgoSettings(app_namespaces=("team",), local_enabled=local)
    chance, router, secrets, tallies = random.Random(0), Router(*rules), {}, {}
    for step in range(3000):
        name = f"secret-{chance.randrange(5)}"
        match chance.randrange(4):
            case 0:
                secrets[name] = any_secret(chance, name)
            case 1:
                secrets.pop(name, None)
            case 2:
                tallies[any_route(chance)] = Tally(chance.randint(1, 9), examples=(str(step),))
            case 3 if len(tallies) > 8:
                del tallies[chance.choice(list(tallies))]
        if chance.random() < 0.5:
            fresh = Router(*rules)
            routed = router.route(secrets, tallies)
            assert routed == fresh.route(secrets, tallies)
            for cluster in (*routed.clusters, *routed.unlisted):
                routes = [r for r, server in routed.server_of.items() if server == cluster.server]
                assert cluster.tally.apps == sum(tallies[route].apps for route in routes)

"""Whatever is kept from one turn of the loop to the next saves time, and changes nothing."""

import random

import pytest
from msgspec.structs import replace

from ballast.decide import clusters, decide
from ballast.discovery import applications
from ballast.discovery.routing import Router
from ballast.model.names import LOCAL_SERVER
from ballast.model.objects import ClusterSecret, Route, Tally
from ballast.model.report import Restriction
from ballast.model.sharing import Sidecar
from ballast.model.snapshot import ArgoSettings
from tests.support.eventful import Eventful
from tests.support.kubelet_world import KubeletWorld
from tests.support.memory import MemoryWorld, hubs_and_edges
from tests.support.seeds import in_batches
from tests.support.sharing import SharingWorld
from tests.support.world import World, server_of
from tests.unit.test_ceiling import with_admission

HISTORIES_PER_BATCH = 12


def routed_afresh(inventory):
    router = Router(inventory.namespace, inventory.projects, inventory.argo())
    return router.route(inventory.secrets, inventory.apps.tallies()).clusters


class DoublingWorld(World):
    """Makes every decision twice: with all that earlier ones left, and with nothing."""

    def decide(self):
        decision = super().decide()
        fresh = decide(self.snapshot(), self.now)
        assert decision == fresh
        assert self.snapshot().clusters == routed_afresh(self.inventory)
        assert not fresh.state or list(decision.state.clusters) == list(fresh.state.clusters)
        return decision


@in_batches(HISTORIES_PER_BATCH)
def test_a_cached_decision_equals_one_made_from_nothing(seeds):
    for seed in seeds:
        history = Eventful(seed, DoublingWorld)
        try:
            history.play()
        except Exception as error:
            error.add_note(f"seed {seed}: {history.events}")
            raise


class DoublingMemoryWorld(DoublingWorld, MemoryWorld):
    pass


@pytest.mark.parametrize("seed", range(2))
def test_what_the_pods_memory_teaches_is_the_same_with_a_cache(seed):
    chance, world = random.Random(seed), DoublingMemoryWorld(3, limit=500)
    world.noise = lambda: chance.uniform(0.9, 1.1)
    for step in range(40):
        name = f"c{chance.randrange(9)}"
        if name not in world.sizes:
            world.place(**{name: (step % 3, chance.randint(0, 9), chance.randint(20, 150))})
        elif chance.random() < 0.5:
            world.set_apps(name, chance.randint(0, 9))
        else:
            world.kinds[name] = chance.randint(58, 300)
            world.edit_apps(name, busy=chance.random() < 0.5)
        world.run(5)
        world.scrape()
    assert any(cluster.memory_measured for cluster in world.report.clusters)


class DoublingKubeletWorld(DoublingWorld, KubeletWorld):
    pass


def test_a_search_for_a_bad_cluster_is_the_same_with_a_cache():
    world = DoublingKubeletWorld(3, limit=1500)
    world.place(**{f"c{n}": (n % 3, 4, 45) for n in range(9)})
    world.play(420).bad["c0"] = 20
    assert world.play(1500).cluster("c0").hold is Restriction.QUARANTINED


class DoublingSharingWorld(DoublingWorld, SharingWorld):
    pass


def test_admission_and_sharing_reach_clusters_that_have_not_changed():
    world = DoublingSharingWorld(apps=6)
    world.add("by-hand", apps=1, shard=1)
    world.run(60)
    with_admission(world).run(60)
    assert world.state.clusters[server_of("by-hand")].seen_on == 1
    world.set_sidecar(Sidecar((world.sharing,)))
    world.run(60)
    assert world.cluster("big").hold is Restriction.HOME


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
    told = {}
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
            fresh, news, told = Router(*rules), told.items() ^ tallies.items(), dict(tallies)
            routed = router.route(secrets, {route: tallies.get(route) for route, _ in news})
            assert routed == fresh.route(secrets, tallies)
            for cluster in (*routed.clusters, *routed.unlisted):
                routes = [r for r, server in router.server_of.items() if server == cluster.server]
                assert cluster.tally.apps == sum(tallies[route].apps for route in routes)


@pytest.mark.parametrize(
    "change",
    [
        lambda inventory: inventory.reset_router(),
        lambda inventory: inventory.projects.put("new", ("team",)),
    ],
    ids=["an internal error", "other rules"],
)
def test_a_new_router_hears_of_what_the_last_one_was_told(change):
    world = World(2)
    world.add_all({"a": 2, "b": 3})
    before = world.snapshot().clusters
    change(world.inventory)
    assert world.snapshot().clusters == before
    assert [each.tally.apps for each in before] == [2, 3]


def test_starting_afresh_after_an_internal_error_cannot_meet_it_again(monkeypatch):
    world = World(2)
    world.add_all({"a": 2, "b": 3})
    monkeypatch.setattr(applications, "_tally", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        world.snapshot()
    world.inventory.reset_router()
    monkeypatch.undo()
    assert [each.tally.apps for each in world.snapshot().clusters] == [2, 3]


def test_a_scrape_for_memory_alone_has_no_cluster_assessed_again(monkeypatch):
    world, assessed = hubs_and_edges(), []
    world.scrape(30)
    world.run(1)
    real = clusters._assess
    monkeypatch.setattr(clusters, "_assess", lambda *given: assessed.append(1) or real(*given))
    for pod, scrape in world.scrapes.items():
        assert scrape.objects
        world.scrapes[pod] = replace(scrape, objects=dict.fromkeys(scrape.objects, 101))
    world.decide()
    assert not assessed

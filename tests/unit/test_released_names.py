"""Programs that were written against the first release still import and call what they did."""

import importlib
import inspect
import re
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import dns.message
import dns.name
import pytest
from msgspec import Struct
from msgspec.structs import replace
from prometheus_client import generate_latest

from ballast.files import documents
from ballast.model.objects import ClusterSecret
from ballast.model.placement import Algorithm, Item, Slot
from ballast.model.snapshot import Cluster
from ballast.old_names import MOVED, todays_keywords
from ballast.serve.dns import Responder
from ballast.serve.latest import LatestReport
from ballast.serve.metrics import Metrics
from ballast.views.configmaps import published
from tests.support.world import World, server_of

DATA = Path(__file__).parents[1] / "data"
# The insides of the first release's decision and loop (docs/internals/development.md).
REPLACED = """
    planning.turn:* planning.handover:* planning.load:* planning.pacing:* planning.resize:*
    planning.targets:* planning.decide:examine planning.health:Shards planning.health:assess_shards
    planning.owner_settings:flag_unused_entries planning.owner_settings:resolve_settings
    planning.ownership:is_managed planning.ownership:establish planning.ownership:advise
    planning.reporting:flag_* planning.reporting:build_report planning.sizing:next_wish
    planning.resize_safety:cluster_obstacle planning.resize_safety:unfinished
    planning.topology:Topology planning.topology:survey
    planning.board:* planning.filling:* planning.relief:*
    kube.kopf_session:* kube.publisher:Publisher kube.reflector:Reflector
    reconciler.applier:Applier
""".split()  # noqa: SIM905


def released():
    """A line is a module, a function or class, and its members. `name=` had a default."""
    for line in (DATA / "released-signatures.txt").read_text().splitlines():
        module, *entries = line.split()
        yield module, [re.fullmatch(r"\.?(\w+)(?:\((.*)\))?", each).groups() for each in entries]


def check_call(called, parameters):
    """With every argument and with the required ones, by position and by keyword."""
    unnamed, _, rest = parameters.rpartition("/")
    either, _, named = rest.partition("*")
    unnamed, either, named = (re.findall(r"\w+=?", each) for each in (unnamed, either, named))
    signature = inspect.signature(called)
    first = ["self", *unnamed] if "self" in signature.parameters else unnamed

    def bound(*args, keywords):
        today = todays_keywords(called, {each.rstrip("="): each for each in keywords})
        return signature.bind(*first, *args, **today).arguments

    bound(keywords=[each for each in either + named if not each.endswith("=")])
    assert bound(*either, keywords=named) == bound(keywords=either + named)


def check(module, entries):
    (name, parameters), *members = entries
    today = getattr(importlib.import_module(f"ballast.{module}"), name)
    is_class = isinstance(today, type)
    if parameters is not None and (not is_class or today.__module__.startswith("ballast")):
        check_call(today, parameters)
    for member, its_parameters in members:
        found = getattr(today, member)
        if its_parameters is not None:
            check_call(found, its_parameters)
    if is_class and issubclass(today, Struct) and not hasattr(today, "__post_init__"):
        values = {field: field for field in re.findall(r"\w+", parameters)}
        record = today(**values)
        assert all(getattr(record, f) == f or callable(getattr(record, f)) for f in values)


def test_every_released_name_imports_in_a_new_interpreter():
    program = [sys.executable, "-W", "error", DATA / "released-names.txt"]
    done = subprocess.run(program, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_released_functions_and_classes_take_the_arguments_that_they_took():
    broken, replaced = {}, set()
    for module, entries in released():
        name = f"{module}:{entries[0][0]}"
        if any(fnmatch(name, pattern) for pattern in REPLACED):
            replaced.add(name)
        try:
            check(module, entries)
        except (AssertionError, AttributeError, ImportError, TypeError) as error:
            broken[name] = error
    assert {name: error for name, error in broken.items() if name not in replaced} == {}
    assert replaced <= broken.keys(), "it works, so it is to stay working"


def test_nothing_that_the_first_releases_tests_imported_is_excused():
    lines = re.findall(
        r"from ballast\.(\S+) import (.*)", (DATA / "released-names.txt").read_text()
    )
    imported = [f"{module}:{name}" for module, names in lines for name in names.split(", ")]
    assert len(imported) == 141
    assert [name for name in imported if any(fnmatch(name, each) for each in REPLACED)] == []


@pytest.mark.parametrize(("old", "today"), MOVED.items())
def test_an_old_module_is_the_same_object_as_todays(old, today):
    assert importlib.import_module(f"ballast.{old}") is importlib.import_module(f"ballast.{today}")


def test_documents_are_still_parsed_from_bytes():
    assert documents.parse(data=b"a: b\n---\n---\nc: d\n") == [{"a": "b"}, {"c": "d"}]


@pytest.fixture
def world():
    world = World(3)
    world.add_all({"big": 5, "small": 2}, shard={"big": 2, "small": 1})
    return world


def test_classes_and_functions_take_their_old_keywords(world):
    from ballast.planning.ownership import is_ours

    board = LatestReport()
    board.show(world.run(0))
    responder = Responder(board=board, origin=dns.name.from_text("x"), weight_scale=1)
    query = dns.message.make_query("_shards._tcp.x.", "SRV").to_wire()
    assert len(dns.message.from_wire(responder.respond(query, False)).answer[0]) == 3
    assert b"ballast_shard_applications" in generate_latest(Metrics(board=board).registry)
    big = world.snapshot().clusters[0]
    assert is_ours(big.secrets[0], memory=world.state.clusters[big.server])
    with pytest.raises(
        TypeError, match="'latest' is given under both its old name and its new one"
    ):
        Metrics(board=board, latest=board)


def test_the_calls_that_have_another_form_today_still_answer(world):
    from ballast.planning.fallback import Fallback

    from ballast.discovery.controller import argo_settings
    from ballast.discovery.routing import route_applications
    from ballast.views.overview import shard_summary

    world.configure("argocd-cmd-params-cm", {"controller.sharding.algorithm": "round-robin"})
    report, snapshot, inventory = world.run(0), world.snapshot(), world.inventory
    argo = argo_settings(None, inventory.configmaps)
    assert argo.algorithm is Algorithm.ROUND_ROBIN

    secrets, tallies = inventory.secrets.values(), inventory.apps.tallies()
    routed = route_applications(snapshot.namespace, secrets, tallies, {}, argo)
    assert [(each.name, each.tally.apps) for each in routed.clusters] == [("big", 5), ("small", 2)]
    assert set(routed.server_of.values()) == {server_of("big"), server_of("small")}

    fallback = Fallback(snapshot, 3, 3)
    assert [fallback.owner(each) for each in routed.clusters] == [2, 1]
    assert {fallback.unpinned(each) for each in (*routed.clusters, *routed.unlisted)} == {0, 1, 2}

    no_uid = Cluster("https://x", "x", (ClusterSecret("x", ""),))
    assert Fallback(replace(snapshot, clusters=(no_uid,)), 3, 3).owner(no_uid) == 1

    summary = shard_summary(report, report.shards[2], report.clusters[:1], passing=[])
    assert summary == list(published(report))[2][2]["data"]["summary"]


def test_loads_are_still_divided_around_a_pin_and_a_giant():
    from ballast.planning.shares import divide

    items = [Item("a", 10), Item("b", 10), Item("pinned", 50, pin=0), Item("giant", 100)]
    shares = divide(items, [1, 1, 0, None], [Slot(n) for n in range(4)], 110)
    assert (shares.fair, shares.seats) == (dict.fromkeys(range(4), 10), {3: 2})


def test_a_subclass_takes_old_keywords_and_a_star_gives_old_names():
    names = {}
    exec("from ballast.model.state import *", names)

    class Noted(names["Memory"], frozen=True):
        note: str = ""

    assert Noted(rival="helm", note="x").other_writer == "helm"


def test_the_index_gives_a_routes_applications(world):
    index = world.inventory.apps
    assert sorted(len([app.route for app in index.on(each)]) for each in index.tallies()) == [2, 5]


def test_a_name_that_never_was_is_an_import_error():
    with pytest.raises(ImportError, match="cannot import name 'Lines'"):
        from ballast.files.documents import Lines  # noqa: F401

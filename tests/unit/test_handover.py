"""Confirming a move, nudging the new owner, and noticing a cluster that nobody reconciles."""

import pytest

from tests.support.world import World, server_of


def moved(apps=3, **moves):
    world = World(2, moves=moves, shardSettings=[{"shard": 0, "drain": True}])
    world.add("a", apps=apps, shard=0, ours=True)
    world.run()
    assert world.shards() == {"a": 1}
    return world


def test_a_move_is_unconfirmed_until_an_application_is_reconciled_afterwards():
    world = moved()
    world.run(40, reconciling=False)
    assert world.cluster("a").unconfirmed and server_of("a") in world.decision.watched
    world.reconcile("a")
    assert world.step().handover_seconds == (40,)
    assert not world.cluster("a").unconfirmed and not world.decision.watched


def test_a_failed_comparison_confirms_nothing():
    world = moved()
    world.now += 5
    world.edit_apps("a", 1, reconciled_at=world.now, comparison_failed=True)
    world.step()
    assert world.cluster("a").unconfirmed


def test_a_cluster_without_applications_needs_no_confirming():
    assert not moved(apps=0).cluster("a").unconfirmed


def test_past_the_deadline_a_handover_is_overdue():
    world = moved(confirmSeconds=100)
    world.run(99, reconciling=False)
    assert not world.cluster("a").overdue
    world.run(1, reconciling=False)
    assert world.cluster("a").overdue and world.problems("HandoverOverdue")


@pytest.mark.parametrize(("nudge", "expected"), [(False, 0), (True, 3)])
def test_the_nudge_goes_to_each_application_once_unless_it_is_off(nudge, expected):
    world = moved(nudge=nudge)
    assert not world.nudges
    world.run(300, reconciling=False)
    assert len(world.nudges) == expected


@pytest.mark.parametrize(
    ("timeout", "hours", "stalled"),
    [(None, 57, True), (None, 0.1, False), ("12h", 3, False), ("12h", 57, True), ("0", 57, None)],
)
def test_stalled_follows_argo_cds_own_timeout(timeout, hours, stalled):
    world = World(2)
    world.configure("argocd-cm", {"timeout.reconciliation": timeout} if timeout else {})
    world.add("a", apps=3, shard=0, ours=True)
    world.edit_apps("a", reconciled_at=world.now - hours * 3600)
    world.run()
    assert world.cluster("a").stalled is stalled
    assert bool(world.problems("Stalled")) is bool(stalled)


def test_one_fresh_application_shows_that_someone_reconciles():
    world = World(2)
    world.add("a", apps=3, shard=0, ours=True)
    world.run(3600, reconciling=False)
    assert world.cluster("a").stalled
    world.reconcile("a")
    world.run()
    assert not world.cluster("a").stalled

"""The planner's balance and churn over whole histories, and the command that shows them."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

from ballast.whatif.simulate import Shape, peak_lower_bound, run
from tests.benchmarks.planner import optimum, small_fleets, worst_shard

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("shape", [Shape.SMALL, Shape.UNIFORM, Shape.TIERED, Shape.LONG_TAIL])
def test_ballast_stays_within_its_bound_and_moves_little(shape):
    simulation = run(shape, range(1, 4), 20, lambda fleet: fleet)
    ours, *theirs = simulation.outcomes
    assert ours.worst_peak <= 1.10 < min(each.worst_peak for each in theirs)
    assert ours.drift_percent <= (0.6 if shape is Shape.SMALL else 0.3)
    assert ours.scale_out_percent <= 115 / (simulation.shards + 1)
    assert ours.scale_in_percent < min(each.scale_in_percent for each in theirs)


def test_in_cnoes_setting_only_the_removed_shards_clusters_move():
    ours, *theirs = run(Shape.CNOE, range(10), 0, lambda fleet: fleet).outcomes
    assert [steps[-1].unforced_clusters for steps in ours.runs] == [0] * 10
    assert all(steps[-1].moved_clusters >= 9 for steps in ours.runs)
    assert min(each.scale_in_extra_clusters for each in theirs) > 5


def test_small_fleets_are_placed_close_to_the_exact_optimum():
    for loads, shards in small_fleets(150):
        best = optimum(loads, shards)
        assert peak_lower_bound(loads, shards) <= best <= worst_shard(loads, shards) <= 1.10 * best


def test_the_optimum_and_the_floor_on_known_cases():
    assert optimum([3, 3, 2, 2, 2], 2) == peak_lower_bound([3, 3, 2, 2, 2], 2) == 6
    assert peak_lower_bound([90, 1, 1], 2) == 90
    assert peak_lower_bound([10, 10, 9, 8], 3) == 17
    assert peak_lower_bound([4] * 30, 3) == 40


def test_the_seed_decides_the_result(ballast):
    def simulate(seed):
        return ballast("simulate", "--shape", "small", "--seed", seed, "-o", "json").json()

    assert simulate(7) == simulate(7)
    assert simulate(7)["outcomes"] != simulate(8)["outcomes"]


def test_it_runs_on_the_users_fleet_and_draws_no_names(ballast, tmp_path):
    out = ballast("simulate", ROOT / "tests/data/fleet.yaml", "--svg", tmp_path / "c.svg").out
    assert out.startswith("6 clusters on 3 shards, 3 runs from seed 1")
    assert len(ElementTree.parse(tmp_path / "c.svg").findall("{*}polyline")) == 8
    assert "prod" not in (tmp_path / "c.svg").read_text()


def test_two_fleets_are_one_too_many(ballast):
    assert "only one fleet" in ballast("simulate", "-", "--shape", "edge", code=2).err


def test_the_published_chart_is_what_the_command_draws(ballast, tmp_path):
    """To refresh it: ballast simulate --runs 10 --svg docs/internals/comparison.svg"""
    ballast("simulate", "--runs", 10, "--svg", tmp_path / "chart.svg")
    assert (tmp_path / "chart.svg").read_bytes() == (
        ROOT / "docs/internals/comparison.svg"
    ).read_bytes()

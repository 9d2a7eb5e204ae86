from dataclasses import replace

import numpy as np
import pytest

from bids_app.evaluation import edges
from bids_app.evaluation.nuisance import build_cohort_design
from tests.evaluation.designs import make_cohort, make_labels


def select_edges(maps, target, participants=None, groups=None, permutation_count=199, **confounds):
    cohort = make_cohort(target, participants, groups, maps, **confounds)
    cohort = replace(cohort, confounds=tuple(confounds))
    return edges.select_edges(cohort, maps, build_cohort_design(cohort), permutation_count, 0).table


def simulate_maps(rng, scan_count):
    return rng.random((scan_count, 6, 6)) ** 3


def list_significant(table):
    return table[table["p"] <= 0.05][["class", "from", "to"]].to_numpy().tolist()


def test_select_edges_planted_edges_are_extreme_stable_and_significant():
    maps, y = simulate_maps(np.random.default_rng(0), 60), np.arange(60) % 2
    maps[:, 1, 4] += 0.6 * y
    maps[:, 3, 2] -= 0.6 * y
    maps[:7, 5], maps[:7, :, 5] = np.nan, np.nan
    table = select_edges(maps, make_labels(y))
    assert list(np.sign(table["weight"])) == [1] * 5 + [-1] * 5
    expected = [["b", "region1", "region4"], ["b", "region3", "region2"]]
    assert list_significant(table) == list_significant(table.iloc[[0, -1]]) == expected
    assert list(table["stability"].iloc[[0, -1]]) == [1, 1]
    assert table["stability"].iloc[1:-1].max() < 1


def test_select_edges_numeric_target_finds_planted_edge():
    rng = np.random.default_rng(0)
    maps, age = simulate_maps(rng, 60), rng.uniform(20, 80, 60)
    maps[:, 2, 0] -= age / 60
    last = select_edges(maps, age).iloc[-1]
    assert (last["from"], last["to"]) == ("region2", "region0")
    assert last["weight"] < 0 and last["p"] == pytest.approx(1 / 200)


@pytest.mark.parametrize("index", [0, 1])
def test_select_edges_three_classes_gives_edges_for_each(index):
    maps, y = simulate_maps(np.random.default_rng(0), 60), np.arange(60) % 3
    maps[y == index, 0, 1] += 0.8
    table = select_edges(maps, make_labels(y))
    assert list(table["class"]) == list(np.repeat(["a", "b", "c"], 10))
    assert list_significant(table.iloc[[10 * index]]) == [["ab"[index], "region0", "region1"]]


def test_select_edges_pre_post_change_is_significant():
    rng, participants, session = np.random.default_rng(0), np.arange(40) // 2, np.arange(40) % 2
    maps = simulate_maps(rng, 20)[participants] + 0.1 * simulate_maps(rng, 40)
    maps[:, 1, 4] += 0.1 * session
    first = select_edges(maps, make_labels(session), participants).iloc[0]
    assert (first["from"], first["to"], first["stability"]) == ("region1", "region4", 1)
    assert first["p"] < 0.01


@pytest.mark.parametrize("confound", ["mean_fd", "site"])
def test_select_edges_confounded_edge_is_not_significant(confound):
    rng, y = np.random.default_rng(0), np.arange(80) % 2
    maps, confound_values = simulate_maps(rng, 80), np.where(rng.random(80) < 0.85, y, 1 - y)
    maps[:, 0, 1] += confound_values
    assert list_significant(select_edges(maps, make_labels(y))) == [["b", "region0", "region1"]]
    assert list_significant(select_edges(maps, make_labels(y), **{confound: confound_values})) == []


def test_select_edges_no_permutations_gives_no_p():
    maps = simulate_maps(np.random.default_rng(0), 8)
    table = select_edges(maps, make_labels(np.arange(8) % 2), permutation_count=0)
    assert len(table) == 10 and table["p"].isna().all()


@pytest.mark.parametrize("unit", ["sessions", "families"])
def test_select_edges_random_labels_controls_family_wise_error(unit, monkeypatch):
    monkeypatch.setattr(edges, "RESAMPLE_COUNT", 1)
    rng, draw_count, units = np.random.default_rng(0), 60, np.arange(36) // 3
    participants = units if unit == "sessions" else np.arange(36)
    rejection_count = 0
    for _ in range(draw_count):
        maps = simulate_maps(rng, 12)[units] + 0.05 * simulate_maps(rng, 36)
        y = rng.permutation(np.arange(12) % 2)[units]
        table = select_edges(maps, make_labels(y), participants, units, 59, mean_fd=rng.random(36))
        rejection_count += bool(list_significant(table))
    assert rejection_count / draw_count <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / draw_count)

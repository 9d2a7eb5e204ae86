"""Tests of the families of features, and of the correction across them."""

import numpy as np
import pandas as pd
import pytest

from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.families import Family, iterate_direction_families
from bids_app.evaluation.inference import fit_family, summarize_families
from bids_app.models.scans import Scan

PARTICIPANT_COUNT = 20


@pytest.fixture
def cohort():
    ids = [f"sub-{number}" for number in range(PARTICIPANT_COUNT)]
    table = pd.DataFrame({"participant_id": ids, "truth": ["a", "b"] * 10, "site": np.nan})
    regions = pd.DataFrame({"name": [*"wxyz"], "network": ["first", "second"] * 2})
    scans = [Scan(np.eye(4), person=participant_id) for participant_id in ids]
    return Cohort(scans, table, regions, "Toy", "group", ("a", "b"))


def test_iterate_direction_families_interleaved_networks_keep_sign_of_flow(cohort):
    flow = np.zeros((4, 4))
    flow[np.ix_([0, 2], [1, 3])] = 1  # each region of `first` drives each of `second`
    directions = np.tile(flow - flow.T, (PARTICIPANT_COUNT, 1, 1))
    edges, networks = iterate_direction_families(cohort, directions, pd.DataFrame())
    assert edges.values[0].tolist() == [1, 0, 1, -1, 0, 1]
    assert networks.labels.to_numpy().tolist() == [["first", "second"]]
    assert (networks.values == 1).all()


def test_summarize_families_null_features_hold_study_wide_error_rate(cohort):
    rng, labels, minima = np.random.default_rng(0), pd.DataFrame({"metric": [*"abc"]}), []
    for seed in range(30):
        noise = rng.normal(size=(6, PARTICIPANT_COUNT, 3))
        families = (Family("regions", "fc", cohort, values, labels) for values in noise)
        summary = summarize_families([fit_family(family, 59, seed) for family in families])
        minima.append(summary[["p", "p_study"]].min())
    rejections = (pd.DataFrame(minima) <= 0.15).sum()
    assert rejections["p_study"] <= 9 < rejections["p"]  # the 99% binomial limit is 9 of 30

import numpy as np
import pytest

from bids_app.models.registry import build_model
from bids_app.models.serialization import deserialize_model, serialize_model
from tests.models.cohorts import N_REGIONS, PLANTED_REGIONS, make_classification, make_regression


@pytest.mark.parametrize("name", ["dsbgm", "tangent-ridge"])
@pytest.mark.parametrize(
    ("task", "make_cohort"),
    [("classification", make_classification), ("regression", make_regression)],
)
def test_get_edge_weights_loaded_model_ranks_planted_edges_first(name, task, make_cohort):
    model = build_model(name, task).fit(*make_cohort(120))
    weights = deserialize_model(*serialize_model(model)).get_edge_weights()
    is_planted = np.isin(np.triu_indices(N_REGIONS, 1), PLANTED_REGIONS).all(0)
    assert weights[-1, is_planted].min() > weights[-1, ~is_planted].max()


@pytest.mark.parametrize("name", ["dsbgm", "tangent-ridge"])
def test_get_edge_weights_reconstruction_returns_none(name):
    assert build_model(name, "reconstruction").fit(make_regression(6)[0]).get_edge_weights() is None

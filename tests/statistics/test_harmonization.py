import numpy as np
import pandas as pd
import pytest
from neuroCombat import neuroCombat

from bids_app.statistics.harmonization import harmonize_sites

SITES = np.repeat([0, 1, 2], [30, 20, 8])


@pytest.fixture
def study():
    rng = np.random.default_rng(0)
    age = rng.uniform(20, 60, 58) + 5 * SITES
    noise = rng.normal(size=(58, 40)) * rng.uniform(0.5, 2, (3, 40))[SITES]
    return noise + rng.normal(0, 3, (3, 40))[SITES] + age[:, None] / 10, age


def test_harmonize_sites_with_covariate_equals_neurocombat(study):
    features, age = study
    covariates = pd.DataFrame({"site": SITES, "age": age})
    expected = neuroCombat(features.T, covariates, "site", continuous_cols=["age"])["data"].T
    np.testing.assert_allclose(harmonize_sites(features, SITES, age[:, None]), expected, atol=1e-4)


def test_harmonize_sites_missing_values_and_single_sample_site_removes_site_means(study):
    features, _ = study
    features[:5, 0], features[:, 1], features[SITES == 1, 2] = np.nan, 7, np.nan
    harmonized = harmonize_sites(features, [*SITES[:-1], 3])
    np.testing.assert_array_equal(np.isnan(harmonized), np.isnan(features))
    assert (harmonized[:, 1] == 7).all()
    assert pd.DataFrame(harmonized).groupby(SITES).mean().std().max() < 0.5

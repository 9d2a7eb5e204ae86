import numpy as np
import pandas as pd
import pytest

from bids_app.statistics.design import build_design

GROUP = np.array(["control", "case"] * 6)
AGE = np.random.default_rng(0).uniform(20, 60, 12)
PAIRS = np.arange(12) // 2


def test_build_design_numeric_site_codes_are_categorical():
    sites = np.repeat([1, 2, 3], 4)
    confounds = pd.DataFrame({"mean_fd": np.nan, "minutes": 5.0 * sites})
    design = build_design(GROUP, classes=["control", "case"], sites=sites, confounds=confounds)
    assert design.nuisance_terms == ("minutes", "site")
    assert np.linalg.matrix_rank(design.nuisance) == 2
    assert design.target[:, 0].tolist() == [0, 1] * 6


@pytest.mark.parametrize(
    ("target", "participants", "expected"),
    [
        (GROUP, PAIRS, True),
        (GROUP[PAIRS], PAIRS, False),
        (["pre"] * 10 + ["post"] * 2, [*range(10), 0, 1], True),
        (np.r_[AGE, AGE[0] + 1], [*range(12), 0], False),
    ],
)
def test_build_design_repeated_scans_detects_within_participant_target(
    target, participants, expected
):
    assert build_design(target, participants).within_participants is expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": np.arange(12) % 4}, "nested in site"),
        ({"sites": GROUP, "participants": PAIRS}, "nested in site"),
        ({"covariates": pd.DataFrame({"age": AGE, "months": 12 * AGE})}, "age is .* by months"),
        ({"covariates": pd.DataFrame({"age": AGE, "drug": GROUP})}, "collinear with drug,"),
        ({"interaction": AGE, "participants": PAIRS}, "varies within participants"),
        ({"interaction": AGE}, "requires a target that varies"),
    ],
)
def test_build_design_untestable_design_raises_with_cause(options, message):
    with pytest.raises(ValueError, match=message):
        build_design(GROUP, **options)

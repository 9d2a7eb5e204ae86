"""Selection of the SC measure at the group level."""

import numpy as np
import pytest

from bids_app.errors import NothingSelectedError
from tests.io.cohorts import (
    get_exclusion_reasons,
    load_cohort,
    simulate_run,
    write_matrix_file,
    write_run_record,
)

_, FC, SC = simulate_run(1)
FACTORS = {"count": 1, "density": 2, "weight": 3, "meanlength": 4, "meanfa": 5}


def write_participant(root, participant, measures=tuple(FACTORS)):
    name = f"{participant}_task-rest"
    write_run_record(root, name, [write_matrix_file(root, name, FC)])
    paths = [
        write_matrix_file(
            root, participant, FACTORS[stat] * SC, f"atlas-Toy_stat-{stat}_relmat.tsv"
        )
        for stat in measures
    ]
    write_run_record(root, participant, paths)


@pytest.mark.parametrize("measure", ["auto", *FACTORS])
def test_select_runs_sc_measure_selects_its_matrix(tmp_path, measure):
    write_participant(tmp_path, "sub-01")
    data = load_cohort(tmp_path, sc_measure=measure)
    np.testing.assert_allclose(data.cohort.scans[0].sc, FACTORS.get(measure, 1) * SC)
    assert data.selection.sc_measure == measure.replace("auto", "count")


def test_select_runs_scan_without_sc_measure_is_not_given_another(tmp_path):
    write_participant(tmp_path, "sub-01")
    write_participant(tmp_path, "sub-02", ["count"])
    data = load_cohort(tmp_path, sc_measure="weight")
    assert [scan.sc is None for scan in data.cohort.scans] == [False, True]
    assert "--sc-measure weight" in get_exclusion_reasons(data)["sub-02"]


def test_select_runs_unavailable_sc_measure_raises(tmp_path):
    write_participant(tmp_path, "sub-01", ["count", "density"])
    with pytest.raises(NothingSelectedError, match=r"weight \(available: count, density\)"):
        load_cohort(tmp_path, sc_measure="weight")

"""Valid input in unusual forms, which must give the same result as the usual form."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from bids_app.io.description import get_pipeline_name
from bids_app.io.phenotypes import PhenotypeColumn
from bids_app.io.tables import read_table
from tests.io.cohorts import (
    FC,
    NAMES,
    SIGNALS,
    get_run_path,
    load_cohort,
    simulate_run,
    write_description,
    write_matrix_file,
    write_run_record,
)

SERIES, R, _ = simulate_run(1)
RUN = "sub-01_task-rest"


@pytest.fixture
def root(tmp_path):
    return write_description(tmp_path / "input")


def parse_column(directory, values):
    column = PhenotypeColumn("score", pd.Series(values, dtype=object), directory / "table.tsv")
    return column.parse_values().astype(object).fillna("missing").tolist()


def test_load_participant_named_fisher_is_read_as_r(root):
    write_matrix_file(root, "sub-Fisher_task-rest", R)
    assert_allclose(load_cohort(root).cohort.scans[0].fc, R, atol=1e-5)


@pytest.mark.parametrize("stat", ["fisherz", "correlationz", "z"])
def test_load_weak_connections_named_z_are_converted(root, stat):
    expected = np.where(np.eye(len(R)), 1, R / 2)
    z = np.arctanh(expected - np.eye(len(R)))
    write_matrix_file(root, RUN, z, FC.replace("pearsoncorrelation", stat))
    assert_allclose(load_cohort(root).cohort.scans[0].fc, expected, atol=1e-5)


def test_load_time_series_with_row_numbers_has_no_extra_region(root):
    pd.DataFrame(SERIES, columns=NAMES).to_csv(get_run_path(root, RUN, SIGNALS), sep="\t")
    cohort = load_cohort(root).cohort
    assert cohort.region_names == NAMES
    assert_allclose(cohort.scans[0].fc, R, atol=1e-5)


def test_load_run_in_two_datasets_has_metrics_of_its_own_record(root, tmp_path):
    write_run_record(root, RUN, [write_matrix_file(root, RUN, R)], mean_fd=0.2, minutes=8)
    write_run_record(tmp_path / "output", RUN, [], status="failed", reason="Out of memory.")
    quality = load_cohort(root, output_dir=tmp_path / "output").quality
    assert quality[["status", "mean_fd", "included"]].to_numpy().tolist() == [["done", 0.2, True]]


def test_load_malformed_exclude_label_excludes_nothing(root, caplog):
    write_matrix_file(root, RUN, R)
    assert load_cohort(root, exclude="sub-01_run2").quality["included"].all()
    assert "sub-01_run2 matches none" in caplog.text


@pytest.mark.parametrize(
    ("generated_by", "expected"),
    [({"Name": "xcp_d"}, "xcp_d"), (["xcp_d"], "xcp_d"), ("xcp_d", "xcp_d"), ([{}], ""), ([], "")],
)
def test_get_pipeline_name_nonstandard_generated_by_is_read(tmp_path, generated_by, expected):
    (tmp_path / "dataset_description.json").write_text(json.dumps({"GeneratedBy": generated_by}))
    assert get_pipeline_name(tmp_path) == expected


def test_read_table_row_longer_than_cell_size_limit_is_read(tmp_path):
    path = tmp_path / "participants.tsv"
    columns = [f"{'question' * 30}{number}" for number in range(600)]
    pd.DataFrame([["sub-01", *range(600)]], columns=["participant_id", *columns]).to_csv(
        path, sep="\t", index=False
    )
    assert read_table(path, ["participant_id"]).shape == (1, 601)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["R", "L", "-9999", "R"], ["R", "L", "missing", "R"]),
        (["1", "2", "-999", "1"], ["1", "2", "missing", "1"]),
        (["7.5", "0", "-999.0", "3"], [7.5, 0, "missing", 3]),
        (["7.5", "-0.5", "-999", "3"], [7.5, -0.5, -999, 3]),
    ],
)
def test_parse_values_missing_code_is_neither_class_nor_number(tmp_path, values, expected):
    assert parse_column(tmp_path, values) == expected


def test_parse_values_missing_code_outside_levels_gives_classes(tmp_path):
    (tmp_path / "table.json").write_text(json.dumps({"score": {"Levels": {1: "", 2: "", 3: ""}}}))
    assert parse_column(tmp_path, ["1", "2", "3", "-999"]) == ["1", "2", "3", "missing"]
